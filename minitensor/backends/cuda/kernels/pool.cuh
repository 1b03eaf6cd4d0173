// The `pool` op. A thread takes one channel of one window, so a warp reads neighbouring channels.

template <class T> __device__ inline void pool(const Instruction& op, Task task) {
  const Operand& out = op.operands[0];      // (p, q, r, n), or for the gradient as `windows`
  const Operand& windows = op.operands[1];  // (p, q, r, i, j, n)
  const Operand& dy = op.operands[2];       // (p, q, r, n)
  constexpr Axes WINDOW = {0, 2};
  i64 height = windows.shape[3];
  i64 width = windows.shape[4];
  i64 channels = windows.shape[5];

  for (i64 position = first_element(task); position < length_of(windows, WINDOW) * channels; position += stride(task)) {
    i64 window = position / channels;
    i64 channel = position - window * channels;

    // As in NumPy, the first NaN wins, and so does the first of equals.
    T* x = elements<T>(windows) + offset_along(windows, WINDOW, window) + channel;
    T largest = *x;
    i64 chosen = 0;
    for (i64 i = 0; i < height; ++i) {
#pragma unroll 2
      for (i64 j = 0; j < width; ++j) {
        T value = x[i * windows.strides[3] + j * windows.strides[4]];
        if (value > largest || (is_nan(value) && !is_nan(largest))) {
          largest = value;
          chosen = i * width + j;
        }
      }
    }

    T* result = elements<T>(out) + offset_along(out, WINDOW, window) + channel;
    if (op.function == POOL_MAX) {
      *result = largest;
      continue;
    }
    T gradient = elements<T>(dy)[offset_along(dy, WINDOW, window) + channel];
    if (op.function == POOL_GATED_MAX_GRADIENT) gradient *= T(largest > 0);
    for (i64 i = 0; i < height; ++i) {
#pragma unroll 1
      for (i64 j = 0; j < width; ++j)
        result[i * out.strides[3] + j * out.strides[4]] = i * width + j == chosen ? gradient : T(0);
    }
  }
}
