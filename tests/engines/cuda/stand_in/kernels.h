// The kernel source, compiled for the host and run thread after thread.
#pragma once

#include <cstring>
#include <type_traits>

#include "state.h"

namespace kernels {

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Index {
    unsigned x;
};
inline Index blockIdx, threadIdx;

// Every access of the kernels makes its pointer here, which is where its type shows what to check.
struct __cvta_global_to_generic {
    uint64_t address;

    explicit __cvta_global_to_generic(uint64_t address) : address(address) {}
    template <class T> explicit operator T *() const {
        return (T *)stand_in::touch(address, sizeof(T), alignof(T), !std::is_const_v<T>);
    }
};

template <class To, class From> To same_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }
inline double __fma_rn(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline void atomicMax(unsigned *largest, unsigned value) { *largest = *largest < value ? value : *largest; }
inline void atomicAnd(unsigned *bits, unsigned value) { *bits &= value; }
inline void atomicOr(unsigned *bits, unsigned value) { *bits |= value; }
inline void atomicAdd(unsigned long long *sum, unsigned long long value) { *sum += value; }

// Threads run from the last to the first, so the higher lanes of a warp have already offered their values.
inline std::vector<unsigned long long> offered[32];

inline unsigned long long __shfl_down_sync(unsigned mask, unsigned long long value, unsigned distance) {
    unsigned lane = threadIdx.x % 32, call = offered[lane].size();
    offered[lane].push_back(value);
    if (mask != 0xffffffff || offered[31].size() <= call) throw stand_in::Fault{"a shuffle lacks part of its warp"};
    return lane + distance < 32 ? offered[lane + distance].at(call) : value;
}

#include KERNEL_SOURCE

inline void launch(void (*kernel)(Step), unsigned blocks, unsigned threads, Step step) {
    for (blockIdx.x = blocks; blockIdx.x--;)
        for (threadIdx.x = threads; threadIdx.x--;) {
            offered[threadIdx.x % 32].clear();
            kernel(step);
        }
}

}  // namespace kernels
