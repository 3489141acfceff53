// Runs the unmodified .cu files on the CPU, with one fiber for each CUDA thread.
//
// A warp runs alone as far as the next barrier, and the order of warps flips from block to block,
// so a missing barrier gives wrong numbers. Threads that wait at different places are an error.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

using std::max;
using std::min;

struct Index {
    unsigned x, y;
};
static Index threadIdx, blockIdx, gridDim;

namespace shim {

constexpr int kMostThreads = 1024, kStack = 1 << 16;
constexpr int kFinished = 0;  // otherwise a fiber waits at a line: negative for a barrier

struct Fiber {
    void* resume[5];
    int waits_at;
    unsigned offered;
};

static Fiber fibers[kMostThreads];
static void* scheduler[5];
static unsigned offers[32];  // of the running warp, from its last exchange
static void (*kernel)(const void*);
static const void* arguments;

// swapcontext makes a system call each time, and a block switches tens of thousands of times.
[[gnu::noinline, gnu::no_sanitize_address]] static void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa, gnu::no_sanitize_address]] static void transfer(void** from, void** to) {
    if (!__builtin_setjmp(from)) jump(to);
}

static void wait_at(int place, unsigned offer = 0) {
    Fiber& self = fibers[threadIdx.x];
    self.waits_at = place;
    self.offered = offer;
    transfer(self.resume, scheduler);
}

static void run_kernels() {
    for (;;) {
        wait_at(kFinished);
        kernel(arguments);
    }
}

[[gnu::noipa, gnu::no_sanitize_address]] static void start_fiber() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(kStack);
    context.uc_stack.ss_size = kStack;
    makecontext(&context, run_kernels, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static int started;

// Returns false if the lanes part ways.
static bool run_warp(int warp) {
    Fiber* lanes = fibers + warp * 32;
    do {
        for (int lane = 0; lane < 32; ++lane) {
            threadIdx.x = warp * 32 + lane;
            transfer(scheduler, lanes[lane].resume);
            if (lanes[lane].waits_at != lanes[0].waits_at) return false;
        }
        for (int lane = 0; lane < 32; ++lane) offers[lane] = lanes[lane].offered;
    } while (lanes[0].waits_at > 0);
    return true;
}

static bool run_block(int warps, bool backwards) {
    do {
        for (int i = 0; i < warps; ++i)
            if (!run_warp(backwards ? warps - 1 - i : i)) return false;
        for (int warp = 1; warp < warps; ++warp)
            if (fibers[warp * 32].waits_at != fibers[0].waits_at) return false;
    } while (fibers[0].waits_at != kFinished);
    return true;
}

template <class To, class From>
To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

template <class Arguments>
Arguments parameter_of(void (*)(Arguments));

}  // namespace shim

inline void __syncthreads(int line = __builtin_LINE()) { shim::wait_at(-line); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance, int line = __builtin_LINE()) {
    shim::wait_at(line, shim::same_bits<unsigned>(value));
    return shim::same_bits<T>(shim::offers[(threadIdx.x ^ distance) % 32]);
}

inline unsigned __ballot_sync(unsigned, bool vote, int line = __builtin_LINE()) {
    shim::wait_at(line, vote);
    unsigned votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= shim::offers[lane] << lane;
    return votes;
}

inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline float __uint_as_float(unsigned bits) { return shim::same_bits<float>(bits); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? 0 : a / b; }
#define __expf expf

inline float widen(unsigned short half) { return shim::same_bits<_Float16>(half); }
inline unsigned short to_half(float x) { return shim::same_bits<unsigned short>(_Float16(x)); }

#include "attention.cu"
#include "decoding.cu"

#define EXPORT(name)                                                                      \
    extern "C" const int size_of_##name = sizeof(shim::parameter_of(name));               \
    extern "C" void run_##name(const void* arguments) {                                   \
        name(*static_cast<const decltype(shim::parameter_of(name))*>(arguments));         \
    }

EXPORT(additive_attention_fp32)
EXPORT(additive_attention_fp16)
EXPORT(dot_attention_fp32)
EXPORT(dot_attention_fp16)
EXPORT(copy_rows)
EXPORT(gather_states)
EXPORT(select_candidates)

// Returns false if threads diverged at a shuffle or a barrier.
extern "C" bool launch(void (*run)(const void*), const void* arguments, unsigned x, unsigned y,
                       int threads) {
    static bool backwards;
    for (; shim::started < threads; ++shim::started) {
        threadIdx.x = shim::started;
        shim::start_fiber();
    }
    shim::kernel = run;
    shim::arguments = arguments;
    gridDim = {x, y};
    for (blockIdx.y = 0; blockIdx.y < y; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < x; ++blockIdx.x)
            if (!shim::run_block(threads / 32, backwards = !backwards)) {
                shim::started = 0;  // the fibers are stuck, so the next launch makes new ones
                return false;
            }
    return true;
}
