// Products of tiles in shared memory, for `matmul` and `conv`. The two differ in how they load a tile.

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

// One thread's share of a tile, held in registers on its way from memory to shared memory. A warp's lanes lie
// along whichever axis is contiguous in memory, so that loads are coalesced. A share lies along the other axis.
template <class T> struct TileShare {
  static constexpr int LOADERS = THREADS < TILE * TILE / 4 ? THREADS : TILE * TILE / 4;  // threads with a share
  static constexpr int SIZE = TILE * TILE / LOADERS;

  T values[SIZE];

  // Where this thread's share begins: on the contiguous axis, and on the other one.
  __device__ static int lane() { return threadIdx.x % TILE; }
  __device__ static int first() { return threadIdx.x / TILE * SIZE; }

  // Neither way of storing has a bank conflict.
  __device__ void store(Tile<T>& tile, bool lanes_along_k) const {
    if (threadIdx.x >= LOADERS) return;
    if (lanes_along_k) {
#pragma unroll
      for (int i = 0; i < SIZE; i += 4)
        tile.quad(lane(), first() + i) = {values[i], values[i + 1], values[i + 2], values[i + 3]};
    } else {
#pragma unroll
      for (int i = 0; i < SIZE; ++i) tile.values[first() + i][lane()] = values[i];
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
static_assert(2 * sizeof(Tile<double>) <= TILES_BYTES, "two tiles must fit");
static_assert(THREADS * sizeof(Quad<double>) <= TILES_BYTES, "a quad for each thread must fit");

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

// Adds up the groups' totals, in a fixed order, and calls finish(row, column, total) for each of the tile's outputs.
// Each thread's four rows take turns, since all of them would not fit in shared memory.
template <class T, class Finish>
__device__ inline void finish_tile(Quad<T> (&totals)[4], void* scratch, Finish finish) {
  constexpr int OUTPUTS = 4 * GROUP_THREADS;  // in one turn
  T* partial = static_cast<T*>(scratch);  // [group][output]
#pragma unroll
  for (int turn = 0; turn < 4; ++turn) {
    static_cast<Quad<T>*>(scratch)[threadIdx.x] = totals[turn];
    __syncthreads();  // every group's totals are there
    for (int output = threadIdx.x; output < OUTPUTS; output += THREADS) {
      T total = partial[output];
      for (int group = 1; group < GROUPS; ++group) total += partial[group * OUTPUTS + output];
      finish(output / TILE * 4 + turn, output % TILE, total);
    }
    __syncthreads();  // the totals have been read
  }
}
