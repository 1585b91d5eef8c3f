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

template <int...> struct shim_positions {};

template <class... Parameters, int... positions>
static void shim_call(void (*kernel)(Parameters...), void **arguments, shim_positions<positions...>) {
    kernel(*(Parameters *)arguments[positions]...);
}

template <class... Parameters> static void shim_run(void (*kernel)(Parameters...), void **arguments) {
    shim_call(kernel, arguments, shim_positions<__integer_pack(sizeof...(Parameters))...>{});
}

#define SHIM_ENTRY(name)                                                                      \
    extern "C" { shim_entry name##_entry = {[](void **arguments) { shim_run(name, arguments); }, &shim, \
                                            __start_shim_shared, __stop_shim_shared}; }
