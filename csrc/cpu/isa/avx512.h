// AVX-512 (F, BW, DQ, VL), with the BF16 extension if it is enabled. See simd.h.
#pragma once

#include <immintrin.h>

namespace apex {

APEX_INLINE __mmask16 mask_of(Tail tail) { return (1u << tail.count) - 1; }

APEX_INLINE __m256i load_words(const void* from, Full) { return _mm256_loadu_si256((const __m256i*)from); }
APEX_INLINE __m256i load_words(const void* from, Tail tail) {
  return _mm256_maskz_loadu_epi16(mask_of(tail), from);
}
APEX_INLINE void store_words(void* to, __m256i words, Full) { _mm256_storeu_si256((__m256i*)to, words); }
APEX_INLINE void store_words(void* to, __m256i words, Tail tail) {
  _mm256_mask_storeu_epi16(to, mask_of(tail), words);
}

APEX_INLINE Vec widen_bfloat16(__m512i words, int first) {
  const IntVec upper_halves = (IntVec{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + first) << 16;
  return Vec(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(upper_halves), words));
}
APEX_INLINE Vec widen_bfloat16(__m256i words) { return widen_bfloat16(_mm512_castsi256_si512(words), 0); }

APEX_INLINE __m256i narrow_to_bfloat16(Vec values) {
#ifdef __AVX512BF16__
  return __m256i(_mm512_cvtneps_pbh(values));
#else
  return _mm512_cvtepi32_epi16(__m512i(round_to_bfloat16(values) >> 16));
#endif
}

APEX_INLINE __m256i narrow_to_half(Vec values) { return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }

APEX_INLINE Vec load(const float* from, Full) { return _mm512_loadu_ps(from); }
APEX_INLINE Vec load(const float* from, Tail tail) { return _mm512_maskz_loadu_ps(mask_of(tail), from); }
APEX_INLINE Vec load(const BFloat16* from, Full full) { return widen_bfloat16(load_words(from, full)); }
APEX_INLINE Vec load(const BFloat16* from, Tail tail) { return widen_bfloat16(load_words(from, tail)); }
APEX_INLINE Vec load(const Half* from, Full full) { return _mm512_cvtph_ps(load_words(from, full)); }
APEX_INLINE Vec load(const Half* from, Tail tail) { return _mm512_cvtph_ps(load_words(from, tail)); }

APEX_INLINE void store(float* to, Vec values, Full) { _mm512_storeu_ps(to, values); }
APEX_INLINE void store(float* to, Vec values, Tail tail) { _mm512_mask_storeu_ps(to, mask_of(tail), values); }
APEX_INLINE void store(BFloat16* to, Vec values, Full full) {
  store_words(to, narrow_to_bfloat16(values), full);
}
APEX_INLINE void store(BFloat16* to, Vec values, Tail tail) {
  store_words(to, narrow_to_bfloat16(values), tail);
}
APEX_INLINE void store(Half* to, Vec values, Full full) { store_words(to, narrow_to_half(values), full); }
APEX_INLINE void store(Half* to, Vec values, Tail tail) { store_words(to, narrow_to_half(values), tail); }

APEX_INLINE IntVec load_bytes(const uint8_t* from, Full) {
  return IntVec(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from)));
}
APEX_INLINE IntVec load_bytes(const uint8_t* from, Tail tail) {
  return IntVec(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask_of(tail), from)));
}

APEX_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const Vec cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const Vec quads = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 halves = _mm512_castps512_ps256(quads) + _mm512_extractf32x8_ps(quads, 1);
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

APEX_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
APEX_INLINE float max_lane(Vec values) { return _mm512_reduce_max_ps(values); }
APEX_INLINE Vec sqrt(Vec values) { return _mm512_sqrt_ps(values); }
APEX_INLINE Quad sqrt(Quad values) { return _mm_sqrt_ps(values); }

}  // namespace apex
