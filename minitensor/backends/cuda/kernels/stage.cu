// Running a stage: tasks from ops that do not depend on each other, a block for each.

// A call, so that it is compiled once for both kernels, and the persistent loop takes none of its registers.
__device__ __noinline__ void run_task(Task task, Fault* fault) {
  __shared__ Instruction op;
  __shared__ __align__(16) char scratch[SCRATCH_BYTES];
  __syncthreads();  // the block's last task has finished with both
  for (unsigned word = threadIdx.x; word < sizeof(Instruction) / sizeof(i64); word += THREADS)
    reinterpret_cast<i64*>(&op)[word] = reinterpret_cast<i64*>(task.instruction)[word];
  __syncthreads();  // the instruction is whole

  i64 kind = op.kernel / DTYPE_COUNT;
  i64 dtype = op.kernel % DTYPE_COUNT;
  bool is_float32 = dtype == FLOAT32;
  switch (kind) {
    case KIND_MAP:
      if (dtype == INT64) return map<i64>(op, task);
      return is_float32 ? map<float>(op, task) : map<double>(op, task);
    case KIND_REDUCE:
      if (dtype == INT64) return reduce<i64>(op, task, scratch);
      return is_float32 ? reduce<float>(op, task, scratch) : reduce<double>(op, task, scratch);
    case KIND_MATMUL: return is_float32 ? matmul<float>(op, task, scratch) : matmul<double>(op, task, scratch);
    case KIND_CONV: return is_float32 ? conv<float>(op, task, scratch) : conv<double>(op, task, scratch);
    case KIND_POOL: return is_float32 ? pool<float>(op, task) : pool<double>(op, task);
    case KIND_GATHER: return gather(op, task, fault);
    case KIND_SCATTER: return scatter(op, task, fault);
    case KIND_RANDOM: return is_float32 ? random_draws<float>(op, task) : random_draws<double>(op, task);
    case KIND_SGD: return is_float32 ? sgd<float>(op, task) : sgd<double>(op, task);
    case KIND_ADAM: return is_float32 ? adam<float>(op, task, scratch) : adam<double>(op, task, scratch);
  }
}

// One launch, or one node of a graph.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) run_stage(Task* tasks, Fault* fault) {
  run_task(tasks[blockIdx.x], fault);
}
