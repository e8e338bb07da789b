// Enough of CUDA to run a kernel's source on the host. A warp is 32 fibres that take turns, changing over at each
// shuffle. A block's warps run one after another, each as far as the next barrier, and so do blocks, so atomics
// need no care.

#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __expf expf

using std::max;
using std::min;

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim;

static float2 make_float2(float x, float y) { return {x, y}; }
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static unsigned __float_as_uint(float number) { return std::bit_cast<unsigned>(number); }
static float __fdividef(float dividend, float divisor) { return dividend / divisor; }
static void __stwb(uint4* to, uint4 words) { *to = words; }
static float atomicAdd(float* to, float amount) { return std::exchange(*to, *to + amount); }
static int atomicExch(int* to, int replacement) { return std::exchange(*to, replacement); }

static unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  uint64_t bytes = (uint64_t)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (unsigned)(bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

// What the kernels write in PTX for float16.
namespace half {
struct Pair { _Float16 first, second; };

static float2 unpack(unsigned word) {
  Pair pair = std::bit_cast<Pair>(word);
  return {(float)pair.first, (float)pair.second};
}

static unsigned pack(double first, double second) {
  return std::bit_cast<unsigned>(Pair{(_Float16)first, (_Float16)second});
}

static unsigned multiply_add_pairs(unsigned left, unsigned right, unsigned total) {
  float2 a = unpack(left), b = unpack(right), c = unpack(total);
  return pack((double)a.x * b.x + c.x, (double)a.y * b.y + c.y);
}
}  // namespace half

namespace warp {
constexpr int SIZE = 32, MOST_THREADS = 1024;
enum Status { OK, WRONG_ARGUMENTS, DIVERGED };

static ucontext_t scheduler, fibres[MOST_THREADS];
static char stacks[MOST_THREADS][1 << 17];
static unsigned offers[2][SIZE];  // two sets, so that one lane's next offer cannot replace what another has yet to read
static int turn, waiting, at_barrier;
static bool backwards;  // a missing barrier shows in one order of threads or the other
static std::function<void()> body;

template <typename T>
static T shuffle(T own, int source) {
  int lane = threadIdx.x % SIZE, set = turn % 2;
  offers[set][lane] = std::bit_cast<unsigned>(own);
  waiting++;
  swapcontext(&fibres[threadIdx.x], &scheduler);
  return std::bit_cast<T>(offers[set][source]);
}

static int in_order(int index, int count) { return backwards ? count - 1 - index : index; }

// Until its lanes have ended or come to a barrier.
static Status run_warp(int first_thread) {
  for (turn = 0;; turn++) {
    waiting = 0;
    for (int lane = 0; lane < SIZE; lane++) {
      threadIdx.x = first_thread + in_order(lane, SIZE);
      swapcontext(&scheduler, &fibres[threadIdx.x]);
    }
    if (waiting == 0) return OK;
    if (waiting < SIZE) return DIVERGED;  // some lanes left while others wait for them: undefined on a GPU
  }
}

static Status run_block() {
  const int threads = blockDim.x;
  for (int thread = 0; thread < threads; thread++) {
    getcontext(&fibres[thread]);
    fibres[thread].uc_stack.ss_sp = stacks[thread];
    fibres[thread].uc_stack.ss_size = sizeof(stacks[thread]);
    fibres[thread].uc_link = &scheduler;
    makecontext(&fibres[thread], [] { body(); }, 0);
  }
  do {
    at_barrier = 0;
    for (int index = 0; index < threads / SIZE; index++)
      if (Status status = run_warp(in_order(index, threads / SIZE) * SIZE)) return status;
  } while (at_barrier == threads);
  return at_barrier ? DIVERGED : OK;
}

// Runs blocks first_block to blocks - 1, after checking that the arguments are as many as the kernel's parameters and
// are pointers where it takes pointers.
template <typename... Parameters>
static Status launch(void (*kernel)(Parameters...), int first_block, int blocks, int threads, int count,
                     const int64_t* arguments, const bool* pointers) {
  const bool expected[] = {std::is_pointer_v<Parameters>...};
  if (count != sizeof...(Parameters) || !std::equal(pointers, pointers + count, expected)) return WRONG_ARGUMENTS;
  if (threads % SIZE || threads > MOST_THREADS) return WRONG_ARGUMENTS;
  blockDim.x = threads;
  body = [&] {
    [&]<size_t... I>(std::index_sequence<I...>) { kernel((Parameters)arguments[I]...); }
    (std::index_sequence_for<Parameters...>());
  };
  for (blockIdx.x = first_block; blockIdx.x < (unsigned)blocks; blockIdx.x++)
    if (Status status = run_block()) return status;
  return OK;
}
}  // namespace warp

extern "C" void run_backwards(bool backwards) { warp::backwards = backwards; }

static void __syncthreads() {
  warp::at_barrier++;
  swapcontext(&warp::fibres[threadIdx.x], &warp::scheduler);
}

template <typename T>
static T __shfl_sync(unsigned, T own, int lane, int width) {
  return warp::shuffle(own, threadIdx.x % warp::SIZE / width * width + lane % width);
}

template <typename T>
static T __shfl_xor_sync(unsigned, T own, int distance) {
  return warp::shuffle(own, threadIdx.x % warp::SIZE ^ distance);
}

#define EXPORT_KERNEL(name)                                                                                  \
  extern "C" int launch_##name(int first_block, int blocks, int threads, int count, const int64_t* arguments, \
                               const bool* pointers) {                                                        \
    return warp::launch(name, first_block, blocks, threads, count, arguments, pointers);                      \
  }
