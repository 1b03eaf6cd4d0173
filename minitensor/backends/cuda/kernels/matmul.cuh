// The `matmul` op: out = activation(a @ b + addend), for a and b in any strides.

// Applies the addend and the activation to one element of the product, and stores it.
template <class T> __device__ inline void finish_product(const Instruction& op, i64 row, i64 column, T total) {
  const Operand& out = op.operands[0];
  const Operand& addend = op.operands[3];
  if (op.count == 4) {
    T value = elements<T>(addend)[row * addend.strides[0] + column];
    total = op.function == MATMUL_GATE ? total * T(value > 0) : total + value;
  }
  if (op.function == MATMUL_RELU) total = total < 0 ? T(0) : total;  // a NaN passes through
  if (op.function == MATMUL_TANH) total = long_function(MAP_TANH, total, total);
  elements<T>(out)[row * out.strides[0] + column] = total;
}

// Reads a matrix a tile at a time, whether or not it is transposed.
template <class T> struct MatrixLoader {
  const i64& across_stride;  // the strides stay in the instruction, in shared memory, to save registers
  const i64& k_stride;
  int across_left;  // how much of the tile's width lies inside the operand
  T* next;          // this thread's first value in the next tile
  TileShare<T> share;

  __device__ bool along_k() const { return k_stride == 1; }

  // From each of this thread's values to the following one.
  __device__ i64 step() const { return along_k() ? across_stride : k_stride; }

  __device__ MatrixLoader(T* corner, const i64& across_stride, const i64& k_stride, i64 across_length)
      : across_stride(across_stride), k_stride(k_stride) {
    across_left = int(minimum<i64>(across_length, TILE));
    next = corner + share.lane() * (along_k() ? k_stride : across_stride) + share.first() * step();
  }

  // Reads the next tile into registers, with zeros past the operand's edges.
  __device__ void fetch(i64 k_length) {
    int k_left = int(minimum<i64>(k_length, TILE));
    int lanes_inside = along_k() ? k_left : across_left;
    int steps_inside = along_k() ? across_left : k_left;
    int valid = share.lane() < lanes_inside ? steps_inside - share.first() : 0;
    T* source = next;
#pragma unroll
    for (int i = 0; i < TileShare<T>::SIZE; ++i) {
      share.values[i] = i < valid ? *source : T(0);
      source += step();
    }
    next += TILE * k_stride;
  }

  __device__ void store(Tile<T>& tile) const { share.store(tile, along_k()); }
};

// A block computes TILE x TILE outputs at a time. The next pair of tiles is on its way from memory while
// this pair is multiplied.
template <class T> __device__ inline void tiled_matmul(const Instruction& op, Task task, void* scratch) {
  const Operand& a = op.operands[1];  // (m, k)
  const Operand& b = op.operands[2];  // (k, n)
  int tiles_down = int((a.shape[0] + TILE - 1) / TILE);
  int tiles_across = int((b.shape[1] + TILE - 1) / TILE);
  Tile<T>& a_tile = static_cast<Tile<T>*>(scratch)[0];
  Tile<T>& b_tile = static_cast<Tile<T>*>(scratch)[1];

  for (int tile = task.part; tile < tiles_down * tiles_across; tile += task.parts) {
    i64 top = i64(tile / tiles_across) * TILE;
    i64 left = i64(tile % tiles_across) * TILE;
    MatrixLoader<T> a_loader(elements<T>(a) + top * a.strides[0], a.strides[0], a.strides[1], a.shape[0] - top);
    MatrixLoader<T> b_loader(elements<T>(b) + left * b.strides[1], b.strides[1], b.strides[0], b.shape[1] - left);
    Quad<T> totals[4] = {};
    a_loader.fetch(a.shape[1]);
    b_loader.fetch(a.shape[1]);
    for (i64 k_left = a.shape[1]; k_left > 0; k_left -= TILE) {
      a_loader.store(a_tile);
      b_loader.store(b_tile);
      __syncthreads();  // the tiles are whole
      a_loader.fetch(k_left - TILE);
      b_loader.fetch(k_left - TILE);
      multiply_tiles(a_tile, b_tile, totals);
      __syncthreads();  // everyone has finished with them
    }
    finish_tile(totals, scratch, [&](int row, int column, T total) {
      if (top + row < a.shape[0] && left + column < b.shape[1]) finish_product(op, top + row, left + column, total);
    });
  }
}

// With few rows or columns a tile would be mostly padding, so the threads share out each sum instead.
template <class T> __device__ inline void thin_matmul(const Instruction& op, Task task, void* scratch) {
  const Operand& a = op.operands[1];
  const Operand& b = op.operands[2];
  i64 m = a.shape[0];
  i64 k = a.shape[1];
  i64 n = b.shape[1];

  // Outputs are numbered along the longer side first. A single row or column needs no division.
  bool wide = n >= m;
  auto row = [=](i64 output) {
    if (wide) return m == 1 ? 0 : output / n;
    return n == 1 ? output : output % m;
  };
  auto column = [=](i64 output) {
    if (wide) return output - row(output) * n;
    return n == 1 ? 0 : output / m;
  };

  auto term = [&](i64 output, i64 i) {
    T from_a = elements<T>(a)[row(output) * a.strides[0] + i * a.strides[1]];
    T from_b = elements<T>(b)[i * b.strides[0] + column(output) * b.strides[1]];
    return from_a * from_b;
  };
  auto add = [](T x, T y) { return x + y; };
  auto finish = [&](i64 output, T total) { finish_product(op, row(output), column(output), total); };
  bool terms_are_contiguous = (wide ? b.strides[0] : a.strides[1]) == 1;
  fold(task, scratch, m * n, k, terms_are_contiguous, T(0), term, add, finish);
}

template <class T> __device__ inline void matmul(const Instruction& op, Task task, void* scratch) {
  const Operand& out = op.operands[0];
  if (out.shape[0] <= THIN || out.shape[1] <= THIN) thin_matmul<T>(op, task, scratch);
  else tiled_matmul<T>(op, task, scratch);
}
