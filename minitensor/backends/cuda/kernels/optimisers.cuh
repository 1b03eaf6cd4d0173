// The `sgd` and `adam` ops. Their operands are the parameter, its gradient, the optimiser's state, and
// then the three below. ops.py gives the order of the settings.

__device__ inline i64 step_count(const Instruction& op) { return *elements<i64>(op.operands[op.count - 3]); }
__device__ inline bool has_gradient(const Instruction& op) { return *elements<i64>(op.operands[op.count - 2]); }
__device__ inline double* settings_of(const Instruction& op) { return elements<double>(op.operands[op.count - 1]); }

// A denormal moment becomes zero, as on the CPU.
template <class T> __device__ inline T flushed(T moment) {
  T smallest_normal = sizeof(T) == 4 ? T(0x1p-126) : T(0x1p-1022);
  return fabs(moment) < smallest_normal ? T(0) : moment;
}

template <class T> __device__ inline void sgd(const Instruction& op, Task task) {
  if (!has_gradient(op)) return;
  bool is_first_step = step_count(op) == 1;
  double* settings = settings_of(op);
  T lr = settings[SGD_SETTING_LR];
  T sign = settings[SGD_SETTING_SIGN];
  T weight_decay = settings[SGD_SETTING_WEIGHT_DECAY];
  T momentum = settings[SGD_SETTING_MOMENTUM];
  T undamped = 1 - settings[SGD_SETTING_DAMPENING];

  T* parameters = elements<T>(op.operands[0]);
  T* gradients = elements<T>(op.operands[1]);
  T* velocities = elements<T>(op.operands[2]);
  for (i64 i = first_element(task); i < op.operands[0].size; i += stride(task)) {
    T step = sign * gradients[i] + weight_decay * parameters[i];
    if (op.function >= SGD_MOMENTUM) {
      T velocity = flushed(is_first_step ? step : momentum * velocities[i] + undamped * step);
      velocities[i] = velocity;
      step = op.function == SGD_NESTEROV ? step + momentum * velocity : velocity;
    }
    parameters[i] -= lr * step;
    gradients[i] = 0;
  }
}

// By squaring: a few multiplications, where a double pow is hundreds on a board with few FP64 units.
__device__ inline double whole_power(double base, i64 exponent) {
  double power = 1;
  for (; exponent != 0; exponent /= 2) {
    if (exponent % 2) power *= base;
    base *= base;
  }
  return power;
}

// What is the same for every element in one step of Adam.
template <class T> struct AdamCoefficients {
  T sign;
  T weight_decay;
  T shrink;  // AdamW's decay
  T beta1;
  T beta2;
  T one_minus_beta1;
  T one_minus_beta2;
  T eps;
  T step_size;        // lr / (1 - beta1^t)
  T root_correction;  // 1 / sqrt(1 - beta2^t)
};

template <class T> __device__ inline AdamCoefficients<T> adam_coefficients(const Instruction& op) {
  double* settings = settings_of(op);
  double lr = settings[ADAM_SETTING_LR];
  double beta1 = settings[ADAM_SETTING_BETA1];
  double beta2 = settings[ADAM_SETTING_BETA2];
  AdamCoefficients<T> c;
  c.sign = settings[ADAM_SETTING_SIGN];
  c.weight_decay = settings[ADAM_SETTING_WEIGHT_DECAY];
  c.shrink = 1 - lr * settings[ADAM_SETTING_DECOUPLED_DECAY];
  c.beta1 = beta1;
  c.beta2 = beta2;
  c.one_minus_beta1 = 1 - beta1;
  c.one_minus_beta2 = 1 - beta2;
  c.eps = settings[ADAM_SETTING_EPS];
  c.step_size = T(lr) / T(1 - whole_power(beta1, step_count(op)));
  c.root_correction = 1 / sqrt(T(1 - whole_power(beta2, step_count(op))));
  return c;
}

template <class T> __device__ inline void adam(const Instruction& op, Task task, void* scratch) {
  if (!has_gradient(op)) return;  // the whole block leaves, so nobody waits at the barrier

  // The coefficients take float64 arithmetic, which is slow on a Jetson. One thread does it for the block.
  AdamCoefficients<T>* shared = static_cast<AdamCoefficients<T>*>(scratch);
  if (threadIdx.x == 0) *shared = adam_coefficients<T>(op);
  __syncthreads();  // the coefficients are there
  AdamCoefficients<T> c = *shared;

  T* parameters = elements<T>(op.operands[0]);
  T* gradients = elements<T>(op.operands[1]);
  T* means = elements<T>(op.operands[2]);
  T* squares = elements<T>(op.operands[3]);
  T* largest_squares = elements<T>(op.operands[4]);
  for (i64 i = first_element(task); i < op.operands[0].size; i += stride(task)) {
    // The loads come before the stores, so that they wait for memory together.
    T parameter = parameters[i];
    T gradient = c.sign * gradients[i] + c.weight_decay * parameter;
    T mean = flushed(c.beta1 * means[i] + c.one_minus_beta1 * gradient);
    T square = flushed(c.beta2 * squares[i] + c.one_minus_beta2 * gradient * gradient);
    means[i] = mean;
    squares[i] = square;
    if (op.function == ADAM_AMSGRAD) {
      square = maximum(largest_squares[i], square);
      largest_squares[i] = square;
    }
    parameters[i] = parameter * c.shrink - c.step_size * mean / (sqrt(square) * c.root_correction + c.eps);
    gradients[i] = 0;
  }
}
