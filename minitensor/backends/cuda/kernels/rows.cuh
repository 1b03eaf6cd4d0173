// The `gather` and `scatter` ops. A kernel cannot raise, so a bad index is skipped and reported.

// The row that an index means, or -1.
__device__ inline i64 checked_row(i64 index, i64 rows, bool wraps, Fault* fault) {
  i64 lowest = wraps ? -rows : 0;
  if (lowest <= index && index < rows) return index < 0 ? index + rows : index;
  fault->index = index;
  fault->rows = rows;
  fault->raised = 1;
  return -1;
}

template <class T> __device__ inline void gather_as(const Instruction& op, Task task, Fault* fault) {
  const Operand& out = op.operands[0];    // (n, width)
  const Operand& table = op.operands[1];  // (rows, width)
  const Operand& index = op.operands[2];  // (n,)
  i64 width = table.shape[1];
  for (i64 i = first_element(task); i < out.size; i += stride(task)) {
    i64 row = checked_row(elements<i64>(index)[i / width], table.shape[0], op.function == GATHER_WRAP, fault);
    elements<T>(out)[i] = row < 0 ? T(0) : elements<T>(table)[row * table.strides[0] + i % width];
  }
}

// Each element of the table belongs to one thread, which goes through the indices in order. So repeated
// indices need no atomics, and give the CPU's result. A thread owns one column of every `period`-th row.
template <class T> __device__ inline void scatter_as(const Instruction& op, Task task, Fault* fault) {
  const Operand& table = op.operands[0];   // (rows, width)
  const Operand& values = op.operands[1];  // (n, width)
  const Operand& index = op.operands[2];   // (n,)
  i64 width = table.shape[1];
  i64 period = 1;  // a power of two, so that a mask gives row % period
  while (2 * period * width <= stride(task)) period *= 2;
  for (i64 owner = first_element(task); owner < period * width; owner += stride(task)) {
    i64 first_row = owner / width;
    i64 column = owner % width;
    for (i64 i = 0; i < index.size; ++i) {
      i64 row = checked_row(elements<i64>(index)[i], table.shape[0], true, fault);
      if (row < 0 || (row & (period - 1)) != first_row) continue;
      T& target = elements<T>(table)[row * table.strides[0] + column];
      T value = elements<T>(values)[i * width + column];
      target = op.function == SCATTER_ADD ? T(target + value) : value;
    }
  }
}

__device__ inline void gather(const Instruction& op, Task task, Fault* fault) {
  switch (item_bytes(op.operands[0].dtype)) {
    case 8: return gather_as<i64>(op, task, fault);
    case 4: return gather_as<int>(op, task, fault);
    default: return gather_as<unsigned char>(op, task, fault);
  }
}

__device__ inline void scatter(const Instruction& op, Task task, Fault* fault) {
  switch (op.operands[0].dtype) {
    case FLOAT32: return scatter_as<float>(op, task, fault);
    case FLOAT64: return scatter_as<double>(op, task, fault);
    case INT64: return scatter_as<i64>(op, task, fault);
    case INT32: return scatter_as<int>(op, task, fault);
    default: return scatter_as<unsigned char>(op, task, fault);
  }
}
