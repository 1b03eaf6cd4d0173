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

// Four neighbouring values. They move to or from shared memory in vector instructions.
template <class T> struct __align__(16) Quad {
  T values[4];
};

// TILE x TILE values of one operand in shared memory. "Across" runs over a's rows, or over b's columns.
// Each row is padded by 16 bytes, so that quads stored down a column fall in different banks.
template <class T> struct __align__(16) Tile {
  T values[TILE][TILE + 16 / sizeof(T)];  // [k][across]

  __device__ Quad<T>& quad(int k, int across) { return reinterpret_cast<Quad<T>&>(values[k][across]); }
};

// Moves an operand to shared memory a tile at a time, by way of registers. A warp reads along whichever
// axis is contiguous, so loads are coalesced whether or not the operand is transposed.
template <class T> struct TileLoader {
  static constexpr int LOADERS = THREADS < TILE * TILE / 4 ? THREADS : TILE * TILE / 4;  // threads with a share
  static constexpr int SHARE = TILE * TILE / LOADERS;                                    // values for each

  const i64& across_stride;  // the strides stay in the instruction, in shared memory, to save registers
  const i64& k_stride;
  int across_left;  // how much of the tile's width lies inside the operand
  T* next;          // this thread's first value in the next tile
  T held[SHARE];

  __device__ bool along_k() const { return k_stride == 1; }

  // From each of this thread's values to the following one. They lie along the axis that is not contiguous.
  __device__ i64 step() const { return along_k() ? across_stride : k_stride; }

  // Where this thread's share begins: on the contiguous axis, and on the other one.
  __device__ static int lane() { return threadIdx.x % TILE; }
  __device__ static int first() { return threadIdx.x / TILE * SHARE; }

  __device__ TileLoader(T* corner, const i64& across_stride, const i64& k_stride, i64 across_length)
      : across_stride(across_stride), k_stride(k_stride) {
    across_left = int(minimum<i64>(across_length, TILE));
    next = corner + lane() * (along_k() ? k_stride : across_stride) + first() * step();
  }

  // Reads the next tile into registers, with zeros past the operand's edges.
  __device__ void fetch(i64 k_length) {
    int k_left = int(minimum<i64>(k_length, TILE));
    int lanes_inside = along_k() ? k_left : across_left;
    int steps_inside = along_k() ? across_left : k_left;
    int valid = lane() < lanes_inside ? steps_inside - first() : 0;
    T* source = next;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      held[i] = i < valid ? *source : T(0);
      source += step();
    }
    next += TILE * k_stride;
  }

  // Neither way of storing has a bank conflict.
  __device__ void store(Tile<T>& tile) const {
    if (threadIdx.x >= LOADERS) return;
    if (along_k()) {
#pragma unroll
      for (int i = 0; i < SHARE; i += 4)
        tile.quad(lane(), first() + i) = {held[i], held[i + 1], held[i + 2], held[i + 3]};
    } else {
#pragma unroll
      for (int i = 0; i < SHARE; ++i) tile.values[first() + i][lane()] = held[i];
    }
  }
};

// A thread keeps 4 x 4 outputs in registers, so two vector loads feed 16 multiply-adds, and a group of
// 64 threads covers a tile. A larger block has several groups, and each takes its own slice of k (split-K).
constexpr int QUADS_ACROSS = TILE / 4;
constexpr int GROUP_THREADS = QUADS_ACROSS * QUADS_ACROSS;
constexpr int GROUPS = THREADS / GROUP_THREADS;
constexpr int K_SLICE = TILE / GROUPS;
static_assert(TILE == 32 && GROUPS * GROUP_THREADS == THREADS && K_SLICE * GROUPS == TILE, "uneven shares");
static_assert(2 * sizeof(Tile<double>) <= SCRATCH_BYTES, "two tiles must fit");
static_assert(THREADS * sizeof(Quad<double>) <= SCRATCH_BYTES, "a quad for each thread must fit");

// Adds this thread's part of the product of two tiles to its 4 x 4 totals.
template <class T> __device__ inline void multiply_tiles(Tile<T>& a, Tile<T>& b, Quad<T> (&totals)[4]) {
  int first_k = threadIdx.x / GROUP_THREADS * K_SLICE;
  int first_row = threadIdx.x % GROUP_THREADS / QUADS_ACROSS * 4;
  int first_column = threadIdx.x % QUADS_ACROSS * 4;
  constexpr int UNROLLED = sizeof(T) == 4 ? 4 : 1;  // float64 has no registers to spare
#pragma unroll UNROLLED
  for (int k = 0; k < K_SLICE; ++k) {
    Quad<T> from_a = a.quad(first_k + k, first_row);
    Quad<T> from_b = b.quad(first_k + k, first_column);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) totals[i].values[j] += from_a.values[i] * from_b.values[j];
    }
  }
}

// Adds up the groups' totals, in a fixed order, and stores the tile of outputs at (top, left).
// Each thread's four rows take turns, since all of them would not fit in shared memory.
template <class T>
__device__ inline void finish_tile(const Instruction& op, i64 top, i64 left, Quad<T> (&totals)[4], void* scratch) {
  constexpr int OUTPUTS = 4 * GROUP_THREADS;  // in one turn
  const Operand& out = op.operands[0];
  T* partial = static_cast<T*>(scratch);  // [group][output]
#pragma unroll
  for (int turn = 0; turn < 4; ++turn) {
    static_cast<Quad<T>*>(scratch)[threadIdx.x] = totals[turn];
    __syncthreads();  // every group's totals are there
    for (int output = threadIdx.x; output < OUTPUTS; output += THREADS) {
      T total = partial[output];
      for (int group = 1; group < GROUPS; ++group) total += partial[group * OUTPUTS + output];
      i64 row = top + output / TILE * 4 + turn;
      i64 column = left + output % TILE;
      if (row < out.shape[0] && column < out.shape[1]) finish_product(op, row, column, total);
    }
    __syncthreads();  // the totals have been read
  }
}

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
    TileLoader<T> a_loader(elements<T>(a) + top * a.strides[0], a.strides[0], a.strides[1], a.shape[0] - top);
    TileLoader<T> b_loader(elements<T>(b) + left * b.strides[1], b.strides[1], b.strides[0], b.shape[1] - left);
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
    finish_tile(op, top, left, totals, scratch);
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
