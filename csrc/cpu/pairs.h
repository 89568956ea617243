// Two vectors at a time. A pair of 16-bit vectors narrows with one instruction and fills a whole store, which
// matters to the kernels that do little else.
#pragma once

#include "simd.h"

namespace apex {

constexpr int kPairLanes = 2 * kLanes;

struct Pair {
  Vec low, high;
};

#define APEX_PAIR_OPERATOR(op)                                                                \
  APEX_INLINE Pair operator op(Pair a, Pair b) { return {a.low op b.low, a.high op b.high}; } \
  APEX_INLINE Pair operator op(Pair a, float b) { return {a.low op b, a.high op b}; }
APEX_PAIR_OPERATOR(+)
APEX_PAIR_OPERATOR(-)
APEX_PAIR_OPERATOR(*)
#undef APEX_PAIR_OPERATOR

struct FullPair {
  static constexpr Full low{}, high{};
};
struct TailPair {
  explicit TailPair(int count) : low{std::min(count, kLanes)}, high{std::max(count - kLanes, 0)} {}
  Tail low, high;
};

template <class T>
APEX_INLINE Pair load(const T* from, FullPair) {
  return {load(from), load(from + kLanes)};
}
template <class T>
APEX_INLINE Pair load(const T* from, TailPair tail) {
  return {load(from, tail.low), load(from + kLanes, tail.high)};
}
template <class T>
APEX_INLINE void store(T* to, Pair values, FullPair) {
  store(to, values.low);
  store(to + kLanes, values.high);
}
template <class T>
APEX_INLINE void store(T* to, Pair values, TailPair tail) {
  store(to, values.low, tail.low);
  store(to + kLanes, values.high, tail.high);
}

APEX_INLINE Pair keep(Pair values, FullPair, float = 0) { return values; }
APEX_INLINE Pair keep(Pair values, TailPair tail, float rest = 0) {
  return {keep(values.low, tail.low, rest), keep(values.high, tail.high, rest)};
}

// Adds the elements to one vector and their squares to another, in any lanes.
template <class T, class Part>
APEX_INLINE void add_moments(const T* from, Part part, Vec& sum, Vec& squares) {
  const Pair values = load(from, part);
  sum += values.low + values.high;
  squares += values.low * values.low;
  squares += values.high * values.high;
}

#if defined(__AVX512F__)
APEX_INLINE Pair load(const BFloat16* from, FullPair) {
  __m512i words = _mm512_loadu_si512(from);
  asm("" : "+v"(words));  // or the compiler loads them twice
  return {widen_bfloat16(words, 0), widen_bfloat16(words, kLanes)};
}
#endif

#if defined(__AVX512BF16__)
APEX_INLINE void store(BFloat16* to, Pair values, FullPair) {
  _mm512_storeu_si512(to, __m512i(_mm512_cvtne2ps_pbh(values.high, values.low)));
}
APEX_INLINE void add_moments(const BFloat16* from, FullPair, Vec& sum, Vec& squares) {
  const __m512bh values = __m512bh(_mm512_loadu_si512(from)), ones = __m512bh(_mm512_set1_epi16(0x3f80));
  sum = _mm512_dpbf16_ps(sum, values, ones);
  squares = _mm512_dpbf16_ps(squares, values, values);
}
#elif defined(__AVX2__) && !defined(__AVX512F__)
APEX_INLINE void store(BFloat16* to, Pair values, FullPair) {
  const __m256i words = _mm256_packus_epi32(__m256i(round_to_bfloat16(values.low) >> 16),
                                            __m256i(round_to_bfloat16(values.high) >> 16));
  _mm256_storeu_si256((__m256i*)to, _mm256_permute4x64_epi64(words, 0xd8));
}
#endif

// As `for_vectors`, with a FullPair or a TailPair.
template <class Body>
APEX_INLINE void for_pairs(int64_t count, Body&& body) {
  int64_t i = 0;
  for (; i + kPairLanes <= count; i += kPairLanes) body(i, FullPair{});
  if (const int rest = count - i) body(i, TailPair(rest));
}

// As `sum_vectors`. Neighbouring pairs go to `chains` separate sets of sums, so none waits for the one
// before.
template <int n, int chains, class Body>
APEX_INLINE std::array<Vec, n> sum_pairs(int64_t count, Body&& body) {
  return sum_blocks<n>(count, [&](int64_t begin, int64_t end) APEX_BODY {
    std::array<Vec, n> sums[chains] = {};
    if constexpr (chains > 1) {
      for (; begin + chains * kPairLanes <= end; begin += chains * kPairLanes) {
        unrolled<chains>([&](int c) APEX_BODY { body(begin + c * kPairLanes, FullPair{}, sums[c]); });
      }
      unrolled<(chains - 1) * n>([&](int k) APEX_BODY { sums[0][k % n] += sums[1 + k / n][k % n]; });
    }
    for_pairs(end - begin, [&](int64_t i, auto part) APEX_BODY { body(begin + i, part, sums[0]); });
    return sums[0];
  });
}

}  // namespace apex
