// The multiply-and-add step of a matrix product, for each weight type and instruction set.
//
// `Dot<Weight>` reads `kTerms` weights as one vector and multiplies it with a vector of as many values of
// type `Activation`. Each lane of the sums takes `kTerms / kLanes` neighbouring products. Integer sums are
// exact.
#pragma once

#include "simd.h"

namespace apex {

// Without an instruction for them, 16-bit weights are widened to float.
template <class Weight>
struct Dot {
  using Activation = float;
  using Sum = float;
  using Sums = Vec;
  static constexpr int kTerms = kLanes;
  static APEX_INLINE Bits weights(const Weight* from) { return Bits(load(from)); }
  static APEX_INLINE Vec add(Vec sums, Bits weights, Bits values) {
    return sums + Vec(weights) * Vec(values);
  }
};

// The two dot-product instructions are written out, as GCC before 13 copies their sums at every step.
#ifdef __AVX512BF16__
template <>
struct Dot<BFloat16> {
  using Activation = BFloat16;
  using Sum = float;
  using Sums = Vec;
  static constexpr int kTerms = 2 * kLanes;
  static APEX_INLINE Bits weights(const BFloat16* from) { return Bits(_mm512_loadu_si512(from)); }
  static APEX_INLINE Vec add(Vec sums, Bits weights, Bits values) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(values));
    return sums;
  }
};
#endif

// The sums count each weight as `kWeightOffset` larger than it is.
template <>
struct Dot<int8_t> {
  using Sum = uint32_t;
  using Sums = Bits;
#if defined(__AVX512F__)
  // VNNI, which only the first AVX-512 processors lack. The launcher gives those the AVX2 kernel.
  using Activation = int8_t;
  static constexpr int kTerms = 4 * kLanes, kWeightOffset = 128;  // one factor has to be unsigned
  static APEX_INLINE Bits weights(const int8_t* from) { return Bits(_mm512_loadu_si512(from)) ^ 0x80808080; }
  static APEX_INLINE Bits add(Bits sums, Bits weights, Bits values) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(values));
    return sums;
  }
#elif defined(__aarch64__)
  using Activation = int8_t;
  static constexpr int kTerms = 4 * kLanes, kWeightOffset = 0;
  static APEX_INLINE Bits weights(const int8_t* from) { return Bits(vld1q_s8(from)); }
  static APEX_INLINE Bits add(Bits sums, Bits weights, Bits values) {
    const int8x16_t w = int8x16_t(weights), x = int8x16_t(values);
    const int32x4_t low = vpadalq_s16(int32x4_t(sums), vmull_s8(vget_low_s8(w), vget_low_s8(x)));
    return Bits(vpadalq_s16(low, vmull_high_s8(w, x)));
  }
#else
  // Through 16 bits, because the byte multiply (pmaddubsw) saturates.
  using Activation = int16_t;
  static constexpr int kTerms = 2 * kLanes, kWeightOffset = 0;
  static APEX_INLINE Bits weights(const int8_t* from) {
#if defined(__AVX2__)
    return Bits(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from)));
#else
    const __m128i bytes = _mm_loadl_epi64((const __m128i*)from);
    return Bits(_mm_srai_epi16(_mm_unpacklo_epi8(bytes, bytes), 8));
#endif
  }
  static APEX_INLINE Bits add(Bits sums, Bits weights, Bits values) {
#if defined(__AVX2__)
    return sums + Bits(_mm256_madd_epi16(__m256i(weights), __m256i(values)));
#else
    return sums + Bits(_mm_madd_epi16(__m128i(weights), __m128i(values)));
#endif
  }
#endif
};

template <class Element, int count>
struct VectorOf {
  typedef Element Type __attribute__((vector_size(sizeof(Element) * count)));
};
template <class Element, int count = kLanes>
using Vector = typename VectorOf<Element, count>::Type;

template <class V>
APEX_INLINE V load_raw(const void* from) {
  V values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

// Cuts sums off from the loop that made them. Otherwise GCC moves and spills them in every round of it.
template <class Sums>
APEX_INLINE void settle([[maybe_unused]] Sums& sums) {
#ifdef __x86_64__
  asm("" : "+v"(sums));
#endif
}

// In each group of four lanes, the sums of a's, b's, c's and d's lanes there.
template <class Sums>
APEX_INLINE Sums sum_quads(Sums a, Sums b, Sums c, Sums d) {
  const IntVec lane =
      load_raw<IntVec>(std::array{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}.data());
  const IntVec lanes = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * kLanes;  // 0, n, 1, n + 1, 4, n + 4, ...
  using Pairs = Vector<int64_t, kLanes / 2>;
  const Pairs pair = load_raw<Pairs>(std::array<int64_t, 8>{0, 1, 2, 3, 4, 5, 6, 7}.data());
  const Pairs pairs = (pair & ~1) + (pair & 1) * (kLanes / 2);  // 0, n, 2, n + 2, ...
  const Pairs ab = Pairs(__builtin_shuffle(a, b, lanes) + __builtin_shuffle(a, b, lanes + 2));
  const Pairs cd = Pairs(__builtin_shuffle(c, d, lanes) + __builtin_shuffle(c, d, lanes + 2));
  return Sums(__builtin_shuffle(ab, cd, pairs)) + Sums(__builtin_shuffle(ab, cd, pairs + 1));
}

}  // namespace apex
