// The weight layouts that matmul.h multiplies in place.
//
// A layout tells how a tile of `kColumns` outputs advances by one step of `kDepth` terms, in `kParts` parts:
// its four vectors of weights, the vector of a row's activations, and how four vectors of sums become
// outputs. Weight (column, term) lies `column / kColumnGroup` column strides and `term / kTermGroup` term
// strides in.
#pragma once

#include "dot.h"

namespace apex {

struct Strides {
  int64_t column, term;  // in bytes
};

template <class V>
APEX_INLINE void accumulate(void* to, V values, bool first) {
  if (!first) values += load_raw<V>(to);
  std::memcpy(to, &values, sizeof values);
}

// Four outputs, each the sum of one vector's lanes.
template <class Sum, class Sums>
APEX_INLINE void accumulate_lane_sums(Sum* to, const Sums* sums, bool first) {
  const Sums quads = sum_quads(sums[0], sums[1], sums[2], sums[3]);
  Vector<Sum, 4> total = {quads[0], quads[1], quads[2], quads[3]};
  unrolled<kLanes / 4 - 1>([&](int k) APEX_BODY {
    total += load_raw<Vector<Sum, 4>>(reinterpret_cast<const Sum*>(&quads) + 4 * (k + 1));
  });
  accumulate(to, total, first);
}

// [columns, terms], as in nn.Linear.
template <class W>
struct LinearLayout : Dot<W> {
  using Base = Dot<W>;
  static constexpr int kColumns = 4, kDepth = Base::kTerms, kParts = 1, kColumnGroup = 1, kTermGroup = 1;

  static APEX_INLINE Bits weights(const char* step, Strides strides, int, int k) {
    return Base::weights(reinterpret_cast<const W*>(step + k * strides.column));
  }
  static APEX_INLINE Bits activations(const typename Base::Activation* step, int) {
    return load_raw<Bits>(step);
  }
  static APEX_INLINE void finish(float* to, const Vec* sums, bool first) {
    accumulate_lane_sums(to, sums, first);
  }
};

// ATB's NZ: [strips of 32 bytes of terms, columns, 32 bytes]. A vector of 64 bytes holds two columns.
template <class W>
struct StripLayout : Dot<W> {
  using Base = Dot<W>;
  static constexpr int kDepth = 32 / sizeof(W), kColumnGroup = 1, kTermGroup = kDepth;
  static constexpr bool kPaired = Base::kTerms > kDepth;
  static constexpr int kColumns = kPaired ? 8 : 4, kParts = kPaired ? 1 : kDepth / Base::kTerms;

  static APEX_INLINE Bits weights(const char* step, Strides, int part, int k) {
    return Base::weights(reinterpret_cast<const W*>(step) + k * kColumns / 4 * kDepth + part * Base::kTerms);
  }
  static APEX_INLINE Bits activations(const typename Base::Activation* step, int part) {
#ifdef __AVX512F__
    if (kPaired) return Bits(_mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i*)step)));
#endif
    return load_raw<Bits>(step + part * Base::kTerms);
  }
  static APEX_INLINE void finish(typename Base::Sum* to, const typename Base::Sums* sums, bool first) {
    if constexpr (kPaired) {
      const auto quads = sum_quads(sums[0], sums[1], sums[2], sums[3]);
      const Vector<int32_t, sizeof quads / 4> picks = {0, 8, 1, 9, 2, 10, 3, 11};
      const auto pairs = __builtin_shuffle(quads, picks) + __builtin_shuffle(quads, picks + 4);
      accumulate(to, load_raw<Vector<typename Base::Sum, 8>>(&pairs), first);
    } else {
      accumulate_lane_sums(to, sums, first);
    }
  }
};

// [terms, columns], with the columns in groups of 16, so that 16-bit NZ is one too. Each lane is one output.
template <class W>
struct TransposedLayout : Dot<W> {
  using Base = Dot<W>;
  static constexpr int kColumns = 4 * kLanes, kDepth = Base::kTerms / kLanes, kParts = 1;
  static constexpr int kColumnGroup = 16, kTermGroup = 1;

  static APEX_INLINE Bits weights(const char* step, Strides strides, int, int k) {
    const char* from = step + k * kLanes / 16 * strides.column + k * kLanes % 16 * sizeof(W);
#ifdef __AVX512BF16__
    if (kDepth == 2) {
      const Bits lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      const __m512i first = _mm512_castsi256_si512(load_words(from, Full{}));
      const __m512i second = _mm512_castsi256_si512(load_words(from + strides.term, Full{}));
      return Bits(_mm512_permutex2var_epi16(first, __m512i(lane | (lane + 32) << 16), second));
    }
#endif
    return Base::weights(reinterpret_cast<const W*>(from));
  }
  static APEX_INLINE Bits activations(const typename Base::Activation* step, int) {
    return load_raw<uint32_t>(step) - Bits{};
  }
  static APEX_INLINE void finish(float* to, const Vec* sums, bool first) {
    unrolled<4>([&](int k) APEX_BODY { accumulate(to + k * kLanes, sums[k], first); });
  }
};

}  // namespace apex
