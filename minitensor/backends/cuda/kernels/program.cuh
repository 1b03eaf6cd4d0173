// A Program as the host encodes it (encoding.py and cuda/plan.py), and access to its operands.
// The host defines THREADS, and the numbers of dtypes, kinds and functions, ahead of these files.
//
// No pointer here is `const __restrict__`: that would allow the read-only cache, which a resident
// kernel would keep across the jobs that change the memory behind it.

using i64 = long long;
using u64 = unsigned long long;

struct Operand {
  i64 address;  // 0 for a number
  i64 dtype;
  i64 size;
  i64 ndim;
  double real;  // a number's value, in an op on floats
  i64 integer;  // a number's value, in an op on integers
  i64 shape[MAX_DIMS];
  i64 strides[MAX_DIMS];  // in elements
};

struct Instruction {
  i64 kernel;  // kind * DTYPE_COUNT + the dtype that the arithmetic is done in
  i64 function;
  i64 count;                       // of operands
  Operand operands[MAX_OPERANDS];  // outputs, then inputs
};

// One block's share of one op. Any number of parts gives the same result.
struct Task {
  i64 instruction;  // its address
  int part;
  int parts;
};

// An index that was out of range. In pinned memory; the host reads it after synchronising.
struct Fault {
  volatile i64 raised;
  volatile i64 index;
  volatile i64 rows;
};

template <class T> __device__ inline T* elements(const Operand& operand) {
  return reinterpret_cast<T*>(operand.address);
}

// A grid-stride loop over an op's elements, where the grid is the op's tasks.
__device__ inline i64 first_element(Task task) { return i64(task.part) * THREADS + threadIdx.x; }
__device__ inline i64 stride(Task task) { return i64(task.parts) * THREADS; }

__device__ inline int item_bytes(i64 dtype) {
  if (dtype == FLOAT64 || dtype == INT64) return 8;
  if (dtype == FLOAT32 || dtype == INT32) return 4;
  return 1;
}

// Neighbouring axes of an operand, from `first` to `last` inclusive.
struct Axes {
  int first;
  int last;
};

__device__ inline i64 length_of(const Operand& operand, Axes axes) {
  i64 length = 1;
  for (int axis = axes.first; axis <= axes.last; ++axis) length *= operand.shape[axis];
  return length;
}

// The offset of a row-major position along some axes. 64-bit division is slow, so it is the last resort.
__device__ inline i64 offset_along(const Operand& operand, Axes axes, i64 position) {
  i64 offset = 0;
#pragma unroll 1
  for (int axis = axes.last; axis > axes.first; --axis) {
    i64 length = operand.shape[axis];
    bool needs_64_bits = (position | length) >> 32;
    i64 outer = needs_64_bits ? position / length : unsigned(position) / unsigned(length);
    offset += (position - outer * length) * operand.strides[axis];
    position = outer;
  }
  return offset + position * operand.strides[axes.first];
}

__device__ inline i64 offset_of(const Operand& operand, i64 position) {
  return offset_along(operand, {0, int(operand.ndim) - 1}, position);
}

template <class T> __device__ inline bool is_nan(T value) { return value != value; }

// As in NumPy, a NaN on either side wins.
template <class T> __device__ inline T maximum(T a, T b) { return is_nan(a) || b < a ? a : b; }
template <class T> __device__ inline T minimum(T a, T b) { return is_nan(a) || a < b ? a : b; }

// Shared memory, which the kinds of op take turns to use.
constexpr int TILES_BYTES = 2 * TILE * (TILE * 8 + 16);    // two padded float64 tiles
constexpr int SCRATCH_BYTES = TILES_BYTES + 6 * TILE * 8;  // conv needs the most: those, and its offsets
static_assert(SCRATCH_BYTES >= THREADS * 16, "a fold needs 16 bytes for each thread");
