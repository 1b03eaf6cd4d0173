// Just enough of CUDA for g++ to compile the kernels unchanged. machine.cpp runs them.
#pragma once
#include <math.h>

// One load, where a shared library would call a function. There is room for only a few such variables.
#define FAST_THREAD_LOCAL __attribute__((tls_model("initial-exec"))) __thread

struct Index { unsigned x; };
extern FAST_THREAD_LOCAL Index threadIdx, blockIdx, blockDim, gridDim;

#define __global__
#define __device__
#define __shared__ static __thread  // a block's threads are fibers of one OS thread
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads, blocks)

void __syncthreads();
void __nanosleep(unsigned nanoseconds);
unsigned long long nanoseconds();

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
inline unsigned atomicAdd(unsigned* at, unsigned value) { return __atomic_fetch_add(at, value, __ATOMIC_SEQ_CST); }
inline unsigned atomicExch(unsigned* at, unsigned value) { return __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST); }
