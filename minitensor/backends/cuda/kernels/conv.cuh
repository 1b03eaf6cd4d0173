// The `conv` op, as an implicit GEMM: a tiled matrix product that reads an image's windows where they lie.
//
// Element (row, term) of `a` is at offset(row) + offset(term). So the TILE x TILE loads of a tile need only
// 2 x TILE offsets, which the block works out together and keeps in shared memory. The same holds for `b`.

constexpr i64 OUTSIDE = -0x7FFFFFFFFFFFFFFF;  // in place of the offset of a position past an operand's edge

// The offsets of one operand's tile. "Across" runs over a's rows, or over b's columns.
struct TileOffsets {
  i64 across[TILE];
  i64 terms[TILE];
};

struct ConvOffsets {
  TileOffsets a;
  TileOffsets b;
  i64 out_rows[TILE];
  i64 addend_rows[TILE];
};

static_assert(TILES_BYTES + sizeof(ConvOffsets) <= SCRATCH_BYTES, "the offsets must fit after the tiles");

// The block's threads from `first_thread` on fill in the offsets of TILE positions, one each.
__device__ inline void locate(i64* offsets, int first_thread, const Operand& operand, Axes axes, i64 first_position,
                              i64 group) {
  unsigned i = threadIdx.x - first_thread;
  if (i >= TILE) return;
  i64 position = first_position + i;
  bool is_inside = position < length_of(operand, axes);
  offsets[i] = is_inside ? group * operand.strides[0] + offset_along(operand, axes, position) : OUTSIDE;
}

// How far apart neighbouring positions along some axes usually lie.
__device__ inline u64 spacing(const Operand& operand, Axes axes) {
  for (int axis = axes.last; axis >= axes.first; --axis) {
    i64 stride = operand.strides[axis];
    if (operand.shape[axis] > 1) return stride < 0 ? -stride : stride;
  }
  return ~0ull;  // one position has no neighbour
}

// Reads this thread's share of a tile, with zeros past the operand's edges.
template <class Stored, class T>
__device__ inline void fetch_share(TileShare<T>& share, const Operand& operand, const TileOffsets& offsets,
                                   bool lanes_along_k) {
  if (threadIdx.x >= TileShare<T>::LOADERS) return;
  i64 lane_offset = (lanes_along_k ? offsets.terms : offsets.across)[share.lane()];
  const i64* share_offsets = (lanes_along_k ? offsets.across : offsets.terms) + share.first();
#pragma unroll
  for (int i = 0; i < TileShare<T>::SIZE; ++i) {
    bool is_inside = lane_offset != OUTSIDE && share_offsets[i] != OUTSIDE;
    share.values[i] = T(is_inside ? elements<Stored>(operand)[lane_offset + share_offsets[i]] : Stored(0));
  }
}

// A block computes TILE x TILE outputs of one group at a time.
template <class T> __device__ inline void conv(const Instruction& op, Task task, void* scratch) {
  const Operand& out = op.operands[0];     // (g, p, q, r, n)
  const Operand& a = op.operands[1];       // (g, p, q, r, i, j, k)
  const Operand& b = op.operands[2];       // (g, i, j, k, n)
  const Operand& addend = op.operands[3];  // as `out`
  constexpr Axes ROWS = {1, 3};
  constexpr Axes A_TERMS = {4, 6};
  constexpr Axes B_TERMS = {1, 3};
  constexpr Axes COLUMNS = {4, 4};
  bool has_addend = op.count == 4;

  // In a forward pass a's terms are neighbours in memory. For a weight gradient its rows are.
  bool a_along_k = spacing(a, A_TERMS) < spacing(a, ROWS);
  bool b_along_k = spacing(b, B_TERMS) < spacing(b, COLUMNS);

  Tile<T>& a_tile = static_cast<Tile<T>*>(scratch)[0];
  Tile<T>& b_tile = static_cast<Tile<T>*>(scratch)[1];
  ConvOffsets& offsets = *reinterpret_cast<ConvOffsets*>(static_cast<char*>(scratch) + TILES_BYTES);
  int tiles_down = int((length_of(out, ROWS) + TILE - 1) / TILE);
  int tiles_across = int((length_of(out, COLUMNS) + TILE - 1) / TILE);

  for (int tile = task.part; tile < out.shape[0] * tiles_down * tiles_across; tile += task.parts) {
    int group = tile / tiles_across / tiles_down;
    i64 top = i64(tile / tiles_across % tiles_down) * TILE;
    i64 left = i64(tile % tiles_across) * TILE;
    locate(offsets.a.across, 0, a, ROWS, top, group);
    locate(offsets.b.across, TILE, b, COLUMNS, left, group);
    locate(offsets.out_rows, 0, out, ROWS, top, group);
    if (has_addend) locate(offsets.addend_rows, TILE, addend, ROWS, top, group);

    // Each round fetches a pair of tiles, and meanwhile multiplies the pair that the round before fetched.
    TileShare<T> a_share = {};
    TileShare<T> b_share = {};
    Quad<T> totals[4] = {};
    for (i64 term = 0; term < length_of(a, A_TERMS) + TILE; term += TILE) {
      locate(offsets.a.terms, 0, a, A_TERMS, term, 0);
      locate(offsets.b.terms, TILE, b, B_TERMS, term, 0);
      a_share.store(a_tile, a_along_k);
      b_share.store(b_tile, b_along_k);
      __syncthreads();  // the offsets and the tiles are whole
      if (a.dtype == UINT8) fetch_share<unsigned char>(a_share, a, offsets.a, a_along_k);
      else fetch_share<T>(a_share, a, offsets.a, a_along_k);
      fetch_share<T>(b_share, b, offsets.b, b_along_k);
      if (term > 0) multiply_tiles(a_tile, b_tile, totals);
      __syncthreads();  // both have been read
    }

    finish_tile(totals, scratch, [&](int row, int column, T total) {
      if (offsets.out_rows[row] == OUTSIDE || offsets.b.across[column] == OUTSIDE) return;
      if (has_addend) total += elements<T>(addend)[offsets.addend_rows[row] + left + column];
      if (op.function == CONV_RELU) total = total < 0 ? T(0) : total;  // a NaN passes through
      elements<T>(out)[offsets.out_rows[row] + left + column] = total;
    });
  }
}
