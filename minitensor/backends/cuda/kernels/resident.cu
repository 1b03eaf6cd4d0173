// The persistent kernel: it stays on the GPU and runs whole Programs from a queue (cuda/resident.py).
// Every wait in it has a deadline. One thread, the leader, talks to the host.

// In memory it is followed by each stage's first task, with one more entry than there are stages.
struct Plan {
  i64 stages;
  i64 tasks;  // their address
};

struct Job {
  volatile i64 plan;  // its address
  volatile i64 repeats;
};

// In pinned memory, where each read by the GPU crosses the bus. Job n lies at n % QUEUE_LENGTH.
struct Queue {
  volatile i64 submitted;  // written by the host
  volatile i64 stop;       // written by the host
  volatile i64 completed;  // written by the kernel
  volatile i64 heartbeat;  // written by the kernel: it changes while a long job makes progress
  volatile i64 failed;     // written by the kernel
  Job jobs[QUEUE_LENGTH];  // written by the host
};

// What the blocks share. In device memory, zeroed before the first launch.
struct GridState {
  unsigned arrived;              // blocks at the barrier; only atomics touch it
  volatile unsigned generation;  // barriers passed
  volatile unsigned broken;      // whether a barrier timed out
  Job job;                       // the leader's copy of the current job; its plan is 0 when it is time to leave
};

static_assert(sizeof(GridState) == 32, "see resident.py");

constexpr u64 HEARTBEAT_NANOSECONDS = 1000000;

#ifdef __CUDACC__
__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define __nanosleep(duration)  // older GPUs can only spin
#endif

__device__ inline bool is_leader() { return blockIdx.x == 0 && threadIdx.x == 0; }

__device__ inline void fence(bool with_host) {
  if (with_host) __threadfence_system();
  else __threadfence();
}

// Waits for every block, and returns false if one never came. Writes made before it are seen by all blocks
// after it, and `with_host` extends that to the host. A cooperative launch keeps all the blocks resident.
__device__ inline bool grid_barrier(GridState* grid, u64 timeout, bool with_host) {
  __shared__ bool passed;
  __syncthreads();
  if (threadIdx.x == 0) {
    unsigned generation = grid->generation;
    fence(with_host);
    bool is_last = atomicAdd(&grid->arrived, 1u) == gridDim.x - 1;
    if (is_last) {
      atomicExch(&grid->arrived, 0u);
      __threadfence();  // the count is zero before any block can arrive again
      grid->generation = generation + 1;
    }
    u64 began = nanoseconds();
    while (grid->generation == generation && !grid->broken) {
      if (nanoseconds() - began > timeout) grid->broken = 1;
      __nanosleep(20);
    }
    fence(with_host);
    passed = !grid->broken;
  }
  __syncthreads();
  return passed;
}

// The leader waits for job `number`, and copies it to device memory. A job that the host adds just as this
// gives up stays queued, for the next launch.
__device__ inline void fetch_job(Queue* queue, GridState* grid, i64 number, u64 idle_timeout) {
  u64 began = nanoseconds();
  while (!queue->stop) {
    if (queue->submitted > number) {
      __threadfence_system();  // the host wrote the job before the count
      i64 plan = queue->jobs[number % QUEUE_LENGTH].plan;
      i64 repeats = queue->jobs[number % QUEUE_LENGTH].repeats;
      grid->job.plan = plan;
      grid->job.repeats = repeats;
      return;
    }
    if (nanoseconds() - began > idle_timeout) break;
    __nanosleep(100);
  }
  grid->job.plan = 0;
}

// A block's place in the current job. Its first thread writes it. It is in shared memory because the ops
// need all of the registers.
struct Progress {
  Task* tasks;
  i64* first_tasks;  // of each stage
  int stages;
  i64 repeats;  // a copy, since the leader fetches the next job as soon as this one's last barrier opens
  i64 pass;     // counts from 1
  bool finished;
  u64 last_heartbeat;  // the leader's alone
};

__device__ inline void begin_job(Progress& progress, const Job& job) {
  Plan* plan = reinterpret_cast<Plan*>(job.plan);
  progress.tasks = reinterpret_cast<Task*>(plan->tasks);
  progress.first_tasks = reinterpret_cast<i64*>(plan + 1);
  progress.stages = int(plan->stages);
  progress.repeats = job.repeats;
  progress.pass = 1;
  progress.finished = false;
  progress.last_heartbeat = nanoseconds();
}

// The leader tells the host that the job is alive, and asks whether to stop. It does so only now and then.
__device__ inline bool host_wants_stop(Queue* queue, Progress& progress) {
  u64 now = nanoseconds();
  if (now - progress.last_heartbeat < HEARTBEAT_NANOSECONDS) return false;
  progress.last_heartbeat = now;
  queue->heartbeat = now;
  return queue->stop;
}

// One pass through a Program. Returns false if a barrier timed out.
__device__ inline bool run_pass(const Progress& progress, GridState* grid, Fault* fault, u64 timeout) {
  for (int stage = 0; stage < progress.stages; ++stage) {
    int first = int(progress.first_tasks[stage]);
    int end = int(progress.first_tasks[stage + 1]);
    for (int task = first + blockIdx.x; task < end; task += gridDim.x) run_task(progress.tasks[task], fault);
    bool ends_job = progress.pass == progress.repeats && stage == progress.stages - 1;
    if (!grid_barrier(grid, timeout, ends_job)) return false;
  }
  return true;
}

// All the passes of the current job. Returns false if a barrier timed out.
__device__ inline bool run_job(Queue* queue, GridState* grid, Fault* fault, u64 timeout) {
  __shared__ Progress progress;
  if (threadIdx.x == 0) begin_job(progress, grid->job);
  __syncthreads();
  while (!progress.finished) {
    // To stop, the leader makes this pass the last. Every block sees that after the pass's barriers.
    if (is_leader() && host_wants_stop(queue, progress)) grid->job.repeats = progress.pass;
    if (!run_pass(progress, grid, fault, timeout)) return false;
    __syncthreads();  // everyone has finished reading `progress`
    if (threadIdx.x == 0) {
      progress.finished = progress.pass >= progress.repeats || progress.pass >= grid->job.repeats;
      progress.pass += 1;
    }
    __syncthreads();
  }
  return true;
}

// The bounds hold the compiler to few enough registers that RESIDENT_BLOCKS blocks fit on a multiprocessor.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    run_queue(Queue* queue, GridState* grid, Fault* fault, u64 idle_timeout, u64 timeout) {
  __shared__ i64 completed;  // the leader's alone
  if (is_leader()) completed = queue->completed;
  while (true) {
    if (is_leader()) fetch_job(queue, grid, completed, idle_timeout);
    if (!grid_barrier(grid, idle_timeout + timeout, true)) break;
    if (grid->job.plan == 0) return;
    if (!run_job(queue, grid, fault, timeout)) break;
    if (is_leader()) {
      __threadfence_system();  // the host reads the results, and reuses the job's slot, once it sees the count
      completed += 1;
      queue->completed = completed;
    }
  }
  if (threadIdx.x == 0) queue->failed = 1;
}
