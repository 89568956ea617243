// Vectors of floats. Kernels are written once over `Vec`, with the compiler's operators: arithmetic,
// comparisons and `mask ? a : b`. The headers in isa/ hold what differs per instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "kernel.h"

// A loop's body must be inlined for its vectors to stay in registers.
#define APEX_INLINE inline __attribute__((always_inline))
#define APEX_BODY __attribute__((always_inline))

namespace apex {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using DoubleVec = double __attribute__((vector_size(8 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

// How much of a vector a load or store touches. Loads fill the other lanes with zeros.
struct Full {
  static constexpr int count = kLanes;
};
struct Tail {
  int count;
};

APEX_INLINE Vec splat(float value) { return value - Vec{}; }

// Rounds to nearest even in the upper 16 bits of each lane.
APEX_INLINE Bits round_to_bfloat16(Vec values) {
  const Bits bits = Bits(values);
  return values == values ? bits + 0x7fff + (bits >> 16 & 1) : Bits{} + 0x7fc00000;
}

}  // namespace apex

// Each defines, for pointers to float, BFloat16 and Half:
//   load(pointer, Full), store(pointer, Vec, Full)
//   load_bytes(const uint8_t*, Full) -> IntVec
//   sum_each(a, b, c, d) -> Quad, the sum of each one's lanes
//   max(a, b), either of them if one is NaN; max_lane(a); sqrt(Vec), sqrt(Quad)
#if defined(__AVX512F__)
#include "isa/avx512.h"
#elif defined(__AVX2__)
#include "isa/avx2.h"
#elif defined(__SSE2__)
#include "isa/sse2.h"
#elif defined(__aarch64__)
#include "isa/neon.h"
#else
#error "The CPU kernels need x86-64 or aarch64"
#endif

namespace apex {

// Without masked instructions, a tail goes through a whole vector on the stack.
template <class T>
inline std::array<T, kLanes> padded(const T* from, Tail tail) {
  std::array<T, kLanes> lanes{};
  std::memcpy(lanes.data(), from, tail.count * sizeof(T));
  return lanes;
}
template <class T>
__attribute__((noinline)) Vec load(const T* from, Tail tail) {
  if (tail.count % kLanes == 0) return tail.count ? load(from, Full{}) : Vec{};
  return load(padded(from, tail).data(), Full{});
}
template <class T>
__attribute__((noinline)) IntVec load_bytes(const T* from, Tail tail) {
  return load_bytes(padded(from, tail).data(), Full{});
}
template <class T>
__attribute__((noinline)) void store(T* to, Vec values, Tail tail) {
  if (tail.count % kLanes == 0) return tail.count ? store(to, values, Full{}) : void();
  T lanes[kLanes];
  store(lanes, values, Full{});
  std::memcpy(to, lanes, tail.count * sizeof(T));
}

template <class T>
APEX_INLINE Vec load(const T* from) {
  return load(from, Full{});
}
template <class T>
APEX_INLINE void store(T* to, Vec values) {
  store(to, values, Full{});
}

// `values` in the lanes of the part, and `rest` in the others.
APEX_INLINE Vec keep(Vec values, Full, float = 0) { return values; }
APEX_INLINE Vec keep(Vec values, Tail tail, float rest = 0) {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  IntVec lane;
  std::memcpy(&lane, kIndices, sizeof lane);
  return lane < tail.count ? values : splat(rest);
}

APEX_INLINE float sum_lanes(Vec values) { return sum_each(values, Vec{}, Vec{}, Vec{})[0]; }
APEX_INLINE Vec abs(Vec values) { return Vec(Bits(values) & 0x7fffffff); }

// Calls `body(i, part)` for each vector of [0, count): `part` is Full, or a Tail for the last one.
template <class Body>
APEX_INLINE void for_vectors(int64_t count, Body&& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, Full{});
  if (i < count) body(i, Tail{static_cast<int>(count - i)});
}

// Calls `body(k)` for k in [0, count), unrolled so that arrays indexed by k live in registers.
template <int count, class Body>
APEX_INLINE void unrolled(Body&& body) {
#pragma GCC unroll 16
  for (int k = 0; k < count; ++k) body(k);
}

APEX_INLINE Vec add_to_total(double* total, Vec values, bool is_first) {
  DoubleVec sum = {};
  if (!is_first) std::memcpy(&sum, total, sizeof sum);
  sum += __builtin_convertvector(values, DoubleVec);
  std::memcpy(total, &sum, sizeof sum);
  return __builtin_convertvector(sum, Vec);
}

// Adds up the `n` vectors that `block(begin, end)` returns for each block of [0, count). That happens in
// double precision, so the error of a sum does not grow with its length.
template <int n, class Block>
APEX_INLINE std::array<Vec, n> sum_blocks(int64_t count, Block&& block) {
  constexpr int64_t kBlock = 512 * kLanes;
  double totals[n][kLanes];
  for (int64_t begin = 0;; begin += kBlock) {
    std::array<Vec, n> sums = block(begin, std::min(begin + kBlock, count));
    if (__builtin_expect(count <= kBlock, true)) return sums;
    unrolled<n>([&](int k) APEX_BODY { sums[k] = add_to_total(totals[k], sums[k], begin == 0); });
    if (begin + kBlock >= count) return sums;
  }
}

// Like `for_vectors`, where `body(i, part, sums)` adds to `n` vectors.
template <int n, class Body>
APEX_INLINE std::array<Vec, n> sum_vectors(int64_t count, Body&& body) {
  return sum_blocks<n>(count, [&](int64_t begin, int64_t end) APEX_BODY {
    std::array<Vec, n> sums{};
    for_vectors(end - begin, [&](int64_t i, auto part) APEX_BODY { body(begin + i, part, sums); });
    return sums;
  });
}

// Calls `body(T{})` with the element type of a floating dtype.
template <class Body>
APEX_INLINE auto with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::bfloat16) return body(BFloat16{});
  if (dtype == DType::float16) return body(Half{});
  throw std::invalid_argument("this kernel takes float32, bfloat16 or float16");
}

template <class From, class To>
void convert(const From* from, To* to, int64_t count) {
  for_vectors(count, [&](int64_t i, auto part) APEX_BODY { store(to + i, load(from + i, part), part); });
}

}  // namespace apex
