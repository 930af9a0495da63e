// Runs a shipped CUDA source on the host. Each thread of a block is a coroutine, so that
// __syncthreads() is a true barrier: a missing one lets a thread run ahead, as it could on a GPU.
#define _XOPEN_SOURCE 700
#include <math.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

static struct { unsigned x, y; } blockIdx, blockDim, threadIdx;

static unsigned __float_as_uint(float x) {
  unsigned bits;
  memcpy(&bits, &x, 4);
  return bits;
}
static float __uint_as_float(unsigned bits) {
  float x;
  memcpy(&x, &bits, 4);
  return x;
}
static void sincospif(float x, float* sine, float* cosine) { *sine = sin(M_PI * x), *cosine = cos(M_PI * x); }

constexpr unsigned MAX_THREADS = 128;
static ucontext_t scheduler, threads[MAX_THREADS];
static bool finished[MAX_THREADS];
static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }

// Coroutines are slow, so only the kernels that have barriers get them.
#ifdef BATCH_NORM
#include "batch_norm.cu"
typedef Layer Arguments;
typedef void (*Kernel)(Layer, int);
static bool has_barriers(Kernel kernel, Layer) { return kernel == sum_values || kernel == sum_gradients; }
#else
#include "langevin.cu"
typedef Chain Arguments;
typedef void (*Kernel)(Chain, int);
static bool has_barriers(Kernel kernel, Chain chain) { return kernel == finish_or_fall_back && !*chain.usable; }
extern "C" void philox_words(u32* counter, u64 key) { philox(*(u32(*)[4])counter, key); }
#endif

static struct {
  Kernel kernel;
  Arguments arguments;
  int step;
} call;

static void run_thread() {
  call.kernel(call.arguments, call.step);
  finished[threadIdx.x] = true;
}

static void run_block_with_barriers() {
  static char stacks[MAX_THREADS][1 << 16];
  for (unsigned i = 0; i < blockDim.x; ++i) {
    getcontext(&threads[i]);
    threads[i].uc_stack.ss_sp = stacks[i], threads[i].uc_stack.ss_size = sizeof stacks[i];
    threads[i].uc_link = &scheduler;
    makecontext(&threads[i], run_thread, 0);
    finished[i] = false;
  }
  for (bool running = true; running;) {
    running = false;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
      if (!finished[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]), running = true;
  }
}

extern "C" int arguments_size() { return sizeof(Arguments); }

extern "C" void run_grid(Kernel kernel, unsigned grid_x, unsigned grid_y, unsigned block, void* arguments,
                         int step) {
  call.kernel = kernel, call.step = step, blockDim.x = block;
  memcpy(&call.arguments, arguments, sizeof(Arguments));
  const bool barriers = has_barriers(kernel, call.arguments);
  for (blockIdx.x = 0; blockIdx.x < grid_x; ++blockIdx.x)
    for (blockIdx.y = 0; blockIdx.y < grid_y; ++blockIdx.y)
      if (barriers)
        run_block_with_barriers();
      else
        for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) run_thread();
}
