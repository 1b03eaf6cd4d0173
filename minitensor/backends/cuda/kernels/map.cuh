// The `map` op: an elementwise function, in any strides and dtypes.

template <class T> __device__ inline T load(const Operand& operand, i64 position) {
  constexpr bool is_floating = T(0.5) != T(0);
  if (!operand.address) return is_floating ? T(operand.real) : T(operand.integer);
  i64 at = offset_of(operand, position);
  switch (operand.dtype) {
    case FLOAT32: return T(elements<float>(operand)[at]);
    case FLOAT64: return T(elements<double>(operand)[at]);
    case INT64: return T(elements<i64>(operand)[at]);
    case INT32: return T(elements<int>(operand)[at]);
    default: return T(elements<unsigned char>(operand)[at]);
  }
}

template <class T> __device__ inline void store(const Operand& operand, i64 position, T value) {
  i64 at = offset_of(operand, position);
  switch (operand.dtype) {
    case FLOAT32: elements<float>(operand)[at] = float(value); break;
    case FLOAT64: elements<double>(operand)[at] = double(value); break;
    case INT64: elements<i64>(operand)[at] = i64(value); break;
    case INT32: elements<int>(operand)[at] = int(value); break;
    case UINT8: elements<unsigned char>(operand)[at] = (unsigned char)i64(value); break;
    default: elements<unsigned char>(operand)[at] = value != T(0);
  }
}

// Division that rounds down, so that the remainder takes the divisor's sign, as in NumPy.
__device__ inline i64 divide_down(i64 a, i64 b, bool wants_remainder) {
  if (b == 0 || b == -1) return wants_remainder ? 0 : a * b;  // dividing would be undefined, or could overflow
  i64 quotient = a / b;
  i64 remainder = a % b;
  if (remainder != 0 && (remainder < 0) != (b < 0)) {
    quotient -= 1;
    remainder += b;
  }
  return wants_remainder ? remainder : quotient;
}

template <class T> __device__ inline T divide_down(T a, T b, bool wants_remainder) {
  T remainder = fmod(a, b);
  if (b == 0) return wants_remainder ? remainder : a / b;
  T quotient = (a - remainder) / b;
  if (remainder != 0 && (remainder < 0) != (b < 0)) {
    quotient -= 1;
    remainder += b;
  }
  return wants_remainder ? remainder : rint(quotient);
}

// CUDA's pow can miss by a last place, which would make 3 ** 1 truncate to 2. So whole powers are multiplied out.
template <class T> __device__ inline T power(T a, T b) {
  if (a != rint(a) || b != rint(b) || b < 0 || b > 64) return pow(a, b);
  double result = 1;
  for (int i = 0; i < int(b); ++i) result *= a;
  return T(result);
}

// The long functions are calls, so that their registers do not count against every other op.
__device__ __noinline__ i64 long_function(int function, i64 a, i64 b) {
  switch (function) {
    case MAP_BITWISE_AND: return a & b;
    case MAP_BITWISE_OR: return a | b;
    case MAP_BITWISE_XOR: return a ^ b;
    default: return divide_down(a, b, function == MAP_REMAINDER);
  }
}

template <class T> __device__ __noinline__ T long_function(int function, T a, T b) {
  switch (function) {
    case MAP_DIVIDE: return a / b;
    case MAP_POWER: return power(a, b);
    case MAP_SQRT: return sqrt(a);
    case MAP_EXP: return exp(a);
    case MAP_LOG: return log(a);
    case MAP_LOG1P: return log1p(a);
    case MAP_TANH: return tanh(a);
    case MAP_SIN: return sin(a);
    case MAP_COS: return cos(a);
    case MAP_FLOOR: return floor(a);
    case MAP_SIGMOID: return 1 / (1 + exp(-a));
    case MAP_ERF: return erf(a);
    default: return divide_down(a, b, function == MAP_REMAINDER);
  }
}

template <class T> __device__ inline T evaluate(int function, T a, T b, T c) {
  switch (function) {
    case MAP_COPY: return a;
    case MAP_NEGATIVE: return -a;
    case MAP_ABS: return a <= 0 ? T(0) - a : a;
    case MAP_SIGN: return a > 0 ? T(1) : a < 0 ? T(-1) : a;
    case MAP_ADD: return a + b;
    case MAP_SUBTRACT: return a - b;
    case MAP_MULTIPLY: return a * b;
    case MAP_MINIMUM: return minimum(a, b);
    case MAP_MAXIMUM: return maximum(a, b);
    case MAP_CLIP: return minimum(maximum(a, b), c);
    case MAP_WHERE: return a != 0 ? b : c;
    case MAP_GATE: return a * T(b > 0);
    case MAP_LERP: return a + c * (b - a);
    case MAP_EQUAL: return T(a == b);
    case MAP_NOT_EQUAL: return T(a != b);
    case MAP_LESS: return T(a < b);
    case MAP_LESS_EQUAL: return T(a <= b);
    default: return long_function(function, a, b);
  }
}

template <class T> __device__ inline void map(const Instruction& op, Task task) {
  for (i64 i = first_element(task); i < op.operands[0].size; i += stride(task)) {
    T a = load<T>(op.operands[1], i);
    T b = op.count > 2 ? load<T>(op.operands[2], i) : a;
    T c = op.count > 3 ? load<T>(op.operands[3], i) : a;
    store(op.operands[0], i, evaluate(int(op.function), a, b, c));
  }
}
