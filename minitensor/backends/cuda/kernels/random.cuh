// The `random` op. It gives the CPU's stream, since draw i depends only on the key and on counter + i.

__device__ inline u64 splitmix64(u64 key, u64 position) {
  u64 bits = key + position * RANDOM_STEP;
  bits = (bits ^ (bits >> 30)) * RANDOM_MULTIPLIER_0;
  bits = (bits ^ (bits >> 27)) * RANDOM_MULTIPLIER_1;
  return bits ^ (bits >> 31);
}

// In [0, 1), from as many bits as T's significand holds.
template <class T> __device__ inline double uniform_from(u64 bits) {
  return sizeof(T) == 4 ? (bits >> 40) * 0x1p-24 : (bits >> 11) * 0x1p-53;
}

// The Box-Muller transform, with half of the bits for the radius and half for the angle.
__device__ inline double normal_from(u64 bits) {
  double uniform = ((bits >> 32) + 1) * 0x1p-32;  // in (0, 1], so that its logarithm is finite
  double radius = sqrt(-2 * long_function(MAP_LOG, uniform, 0.0));
  double angle = 6.283185307179586 * (bits & 0xFFFFFFFF) * 0x1p-32;
  return radius * long_function(MAP_COS, angle, 0.0);
}

template <class T> __device__ inline void random_draws(const Instruction& op, Task task) {
  const Operand& out = op.operands[0];
  u64 key = elements<u64>(op.operands[1])[0];
  u64 counter = elements<u64>(op.operands[1])[1];
  for (i64 i = first_element(task); i < out.size; i += stride(task)) {
    u64 bits = splitmix64(key, counter + i);
    elements<T>(out)[i] = T(op.function == RANDOM_NORMAL ? normal_from(bits) : uniform_from<T>(bits));
  }
}
