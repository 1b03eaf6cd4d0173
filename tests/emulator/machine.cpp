// Runs kernels on the CPU, and guards memory as the strictest GPU would.
//
// A block's threads are fibers. Each runs alone up to its next barrier, so code that lacks a barrier gives
// a wrong answer every time. Blocks, and the threads in them, go in ascending and descending order by turns.
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "cuda.h"

using u64 = unsigned long long;
using Kernel = void (*)(u64, u64, u64, u64, u64);  // every argument is a pointer or a 64-bit number
struct Launch {
  Kernel kernel;
  u64 blocks, threads, arguments[5];
};

FAST_THREAD_LOCAL Index threadIdx, blockIdx, blockDim, gridDim;

[[noreturn]] static void fail(const char* message) {
  (void)!write(2, message, strlen(message));
  abort();  // so that pytest, which swallows the message, shows where Python was
}

using Place = void* [5];  // where some code has paused, for __builtin_setjmp

struct Fiber {
  Place paused;
  char stack[1 << 15];
};

// One block. In a round, each of its threads runs up to its next barrier.
struct Scheduler {
  std::vector<std::unique_ptr<Fiber>> fibers;
  Place home;  // run_block, while the fibers run
  const Launch* launch;
  bool descending;
  unsigned arrived;   // threads that have had their turn in this round
  unsigned finished;  // those of them that left the kernel
  unsigned naps = 0;
};
static FAST_THREAD_LOCAL Scheduler* scheduler;

// Most of the emulator's time goes here. These builtins are several times as fast as the C library's jumps.
__attribute__((noinline, noclone)) static void resume(Place place) { __builtin_longjmp(place, 1); }

__attribute__((noinline, noclone)) static void transfer(Place from, Place to) {
  if (!__builtin_setjmp(from)) resume(to);
}

static Fiber& next_fiber(Scheduler& own) {
  threadIdx.x = own.descending ? own.launch->threads - 1 - own.arrived : own.arrived;
  return *own.fibers[threadIdx.x];
}

void __syncthreads() {
  Scheduler& own = *scheduler;
  Fiber& current = *own.fibers[threadIdx.x];
  if (++own.arrived == own.launch->threads) {
    if (own.finished == own.arrived) return transfer(current.paused, own.home);
    if (own.finished) fail("emulator: only some of a block's threads reached a barrier\n");
    own.arrived = 0;
  }
  transfer(current.paused, next_fiber(own).paused);
}

static void fiber_main() {
  transfer(scheduler->fibers.back()->paused, scheduler->home);
  for (;;) {
    const u64* a = scheduler->launch->arguments;
    scheduler->launch->kernel(a[0], a[1], a[2], a[3], a[4]);
    ++scheduler->finished;
    __syncthreads();
  }
}

__attribute__((noinline)) static void add_fiber() {
  Fiber& fiber = *scheduler->fibers.emplace_back(new Fiber);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler->home)) setcontext(&context);
}

static void run_block(Scheduler& own, const Launch& launch, unsigned block, bool descending) {
  scheduler = &own;
  while (own.fibers.size() < launch.threads) add_fiber();
  own.launch = &launch;
  own.descending = descending;
  own.arrived = own.finished = 0;
  blockIdx.x = block;
  blockDim.x = launch.threads;
  gridDim.x = launch.blocks;
  transfer(own.home, next_fiber(own).paused);
}

u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void __nanosleep(unsigned) {
  if (++scheduler->naps % 64) sched_yield();
  else usleep(20);
}

// Each kind of memory is one arena, closed to the host by taking away its pages' permissions. An open one
// gets them back a piece at a time as it is touched, so that neither change costs more as the arena fills.
struct Arena {
  char* start;
  const char* complaint;
  std::atomic<bool> open;
};
constexpr u64 ARENA_BYTES = 1ull << 34, PIECE_BYTES = 1 << 18;
static Arena arenas[] = {
    {nullptr, "emulator: the host touched device memory\n"},
    {nullptr, "emulator: the host touched managed memory before a sync\n"},
    {nullptr, "emulator: pinned memory is never closed\n"},
};
static struct sigaction earlier_handler;

static void on_fault(int, siginfo_t* fault, void*) {
  for (Arena& arena : arenas) {
    u64 offset = static_cast<char*>(fault->si_addr) - arena.start;
    if (offset >= ARENA_BYTES) continue;
    if (!arena.open) fail(arena.complaint);
    mprotect(arena.start + offset / PIECE_BYTES * PIECE_BYTES, PIECE_BYTES, PROT_READ | PROT_WRITE);
    return;
  }
  sigaction(SIGSEGV, &earlier_handler, nullptr);
}

static std::atomic<int> blocks_running;

extern "C" {
u64 arena(int kind) {
  if (!arenas[0].start) {
    for (Arena& arena : arenas)
      arena.start = static_cast<char*>(mmap(0, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    struct sigaction handler = {};
    handler.sa_sigaction = on_fault, handler.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &handler, &earlier_handler);
  }
  return u64(arenas[kind].start);
}

void permit(int kind, int allowed) {
  bool was_open = arenas[kind].open.exchange(allowed);
  if (was_open && !allowed) mprotect(arenas[kind].start, ARENA_BYTES, PROT_NONE);
}

void run_launches(const Launch* launches, u64 count) {
  static Scheduler own;
  static bool descending;
  for (const Launch* launch = launches; launch < launches + count; ++launch) {
    descending = !descending;
    for (unsigned i = 0; i < launch->blocks; ++i)
      run_block(own, *launch, descending ? launch->blocks - 1 - i : i, descending ^ (i & 1));
  }
}

// All the blocks at once, an OS thread each, while the host goes on.
void start_cooperative(const Launch* launch) {
  blocks_running = launch->blocks;
  for (unsigned block = 0; block < launch->blocks; ++block)
    std::thread([block, launch = *launch] {
      auto own = std::make_unique<Scheduler>();
      run_block(*own, launch, block, block & 1);
      --blocks_running;
    }).detach();
}

int cooperative_running() { return blocks_running; }
}
