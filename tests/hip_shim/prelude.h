// What hiprtc gives a kernel, for g++. It includes no system header, which keeps a build short.
#pragma once

#include "shim.h"

static shim_state shim;
extern char __start_shim_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shim_shared[] __attribute__((weak, visibility("hidden")));

#define __HIP_PLATFORM_AMD__ 1
#define __global__
#define __device__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("shim_shared")))
#define threadIdx shim.thread
#define blockIdx shim.block
#define blockDim shim.threads
#define gridDim shim.blocks

static inline void __syncthreads() { shim.barrier(); }
static inline void __threadfence() {}
static inline void __threadfence_block() {}

template <class T> static T __shfl(T value, int lane, int width = SHIM_WAVE) {
    T all[SHIM_WAVE];
    shim.exchange(&value, all, sizeof value);
    return all[(threadIdx.x % SHIM_WAVE & ~(width - 1)) + (lane & (width - 1))];
}

#include "matrix.h"

// Fibres are never interrupted, so an atomic is a plain update. There is one for each type that HIP has.
#define SHIM_ATOMIC(name, T, update) \
    static inline T name(T *address, T value) { T old = *address; return *address = update, old; }
#define SHIM_BITS(T)                                                                                     \
    SHIM_ATOMIC(atomicAnd, T, old & value) SHIM_ATOMIC(atomicOr, T, old | value)                          \
    SHIM_ATOMIC(atomicXor, T, old ^ value) SHIM_ATOMIC(atomicExch, T, value)                              \
    SHIM_ATOMIC(atomicAdd, T, (unsigned long long)old + value)                                           \
    static inline T atomicCAS(T *address, T expected, T value) {                                         \
        T old = *address;                                                                                \
        return *address = old == expected ? value : old, old;                                            \
    }
#define SHIM_ORDER(T) \
    SHIM_ATOMIC(atomicMin, T, value < old ? value : old) SHIM_ATOMIC(atomicMax, T, value > old ? value : old)
SHIM_BITS(int) SHIM_BITS(unsigned) SHIM_BITS(unsigned long long)
SHIM_ORDER(int) SHIM_ORDER(unsigned) SHIM_ORDER(long long) SHIM_ORDER(unsigned long long)
SHIM_ATOMIC(atomicAdd, float, old + value) SHIM_ATOMIC(atomicAdd, double, old + value)

#define SHIM_UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define SHIM_BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
SHIM_UNARY(fabs) SHIM_UNARY(floor) SHIM_UNARY(ceil) SHIM_UNARY(trunc) SHIM_UNARY(rint) SHIM_UNARY(sqrt) SHIM_UNARY(erf)
SHIM_UNARY(exp) SHIM_UNARY(exp2) SHIM_UNARY(expm1) SHIM_UNARY(log) SHIM_UNARY(log2) SHIM_UNARY(log1p)
SHIM_UNARY(sin) SHIM_UNARY(cos) SHIM_UNARY(tan) SHIM_UNARY(asin) SHIM_UNARY(acos) SHIM_UNARY(tanh)
SHIM_BINARY(atan2) SHIM_BINARY(pow) SHIM_BINARY(fmod) SHIM_BINARY(fmin) SHIM_BINARY(fmax) SHIM_BINARY(copysign)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf

template <class T> static bool isnan(T x) { return __builtin_isnan(x); }
template <class T> static bool isinf(T x) { return __builtin_isinf(x); }
template <class T> static T min(T a, T b) { return b < a ? b : a; }
template <class T> static T max(T a, T b) { return b > a ? b : a; }
static inline unsigned __popc(unsigned x) { return __builtin_popcount(x); }
static inline unsigned __popcll(unsigned long long x) { return __builtin_popcountll(x); }
static inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

#define SHIM_BITCAST(name, From, To) static inline To name(From x) { return __builtin_bit_cast(To, x); }
SHIM_BITCAST(__float_as_int, float, int) SHIM_BITCAST(__int_as_float, int, float)
SHIM_BITCAST(__float_as_uint, float, unsigned) SHIM_BITCAST(__uint_as_float, unsigned, float)
SHIM_BITCAST(__double_as_longlong, double, long long) SHIM_BITCAST(__longlong_as_double, long long, double)

template <int...> struct shim_positions {};

template <class... Parameters, int... positions>
static void shim_call(void (*kernel)(Parameters...), void **arguments, shim_positions<positions...>) {
    kernel(*(Parameters *)arguments[positions]...);
}

template <class... Parameters> static void shim_run(void (*kernel)(Parameters...), void **arguments) {
    shim_call(kernel, arguments, shim_positions<__integer_pack(sizeof...(Parameters))...>{});
}

template <class... Parameters> static const unsigned *shim_sizes(void (*)(Parameters...)) {
    static const unsigned sizes[] = {sizeof(Parameters)..., 0};
    return sizes;
}

#define SHIM_ENTRY(name)                                                                      \
    extern "C" { shim_entry name##_entry = {[](void **arguments) { shim_run(name, arguments); }, &shim, \
                                            __start_shim_shared, __stop_shim_shared, shim_sizes(name)}; }
