// AVX2 with FMA and F16C. See simd.h.
#pragma once

#include <immintrin.h>

namespace apex {

APEX_INLINE __m256i mask_of(int lanes) { return __m256i(IntVec{0, 1, 2, 3, 4, 5, 6, 7} < lanes); }

// Masks have no lanes narrower than 32 bits, so an odd tail's last word goes on its own.
APEX_INLINE __m128i load_words(const uint16_t* from, Full) { return _mm_loadu_si128((const __m128i*)from); }
__attribute__((noinline)) inline __m128i load_words(const uint16_t* from, Tail tail) {
  const __m128i pairs = _mm_maskload_epi32((const int*)from, _mm256_castsi256_si128(mask_of(tail.count / 2)));
  if (tail.count % 2 == 0) return pairs;
  const __m128i is_last = _mm_cmpeq_epi16(_mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8), _mm_set1_epi16(tail.count));
  return pairs | (is_last & _mm_set1_epi16(from[tail.count - 1]));
}
APEX_INLINE void store_words(uint16_t* to, __m128i words, Full) { _mm_storeu_si128((__m128i*)to, words); }
__attribute__((noinline)) inline void store_words(uint16_t* to, __m128i words, Tail tail) {
  _mm_maskstore_epi32((int*)to, _mm256_castsi256_si128(mask_of(tail.count / 2)), words);
  if (tail.count % 2) to[tail.count - 1] = __v8hi(words)[tail.count - 1];
}

APEX_INLINE Vec widen_bfloat16(__m128i words) {
  const Bits upper_halves = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                             0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(words), __m256i(upper_halves)));
}
APEX_INLINE __m128i narrow_to_bfloat16(Vec values) {
  const __m256i words = __m256i(round_to_bfloat16(values) >> 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}
APEX_INLINE __m128i narrow_to_half(Vec values) { return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }

APEX_INLINE Vec load(const float* from, Full) { return _mm256_loadu_ps(from); }
APEX_INLINE Vec load(const float* from, Tail tail) { return _mm256_maskload_ps(from, mask_of(tail.count)); }
APEX_INLINE void store(float* to, Vec values, Full) { _mm256_storeu_ps(to, values); }
APEX_INLINE void store(float* to, Vec values, Tail tail) {
  _mm256_maskstore_ps(to, mask_of(tail.count), values);
}

APEX_INLINE Vec load(const BFloat16* from, Full part) {
  return widen_bfloat16(load_words((const uint16_t*)from, part));
}
APEX_INLINE Vec load(const BFloat16* from, Tail part) {
  return widen_bfloat16(load_words((const uint16_t*)from, part));
}
APEX_INLINE Vec load(const Half* from, Full part) {
  return _mm256_cvtph_ps(load_words((const uint16_t*)from, part));
}
APEX_INLINE Vec load(const Half* from, Tail part) {
  return _mm256_cvtph_ps(load_words((const uint16_t*)from, part));
}

APEX_INLINE void store(BFloat16* to, Vec values, Full part) {
  store_words((uint16_t*)to, narrow_to_bfloat16(values), part);
}
APEX_INLINE void store(BFloat16* to, Vec values, Tail part) {
  store_words((uint16_t*)to, narrow_to_bfloat16(values), part);
}
APEX_INLINE void store(Half* to, Vec values, Full part) {
  store_words((uint16_t*)to, narrow_to_half(values), part);
}
APEX_INLINE void store(Half* to, Vec values, Tail part) {
  store_words((uint16_t*)to, narrow_to_half(values), part);
}

APEX_INLINE IntVec load_bytes(const uint8_t* from, Full) {
  return IntVec(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
}

APEX_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const Vec cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const Vec quads = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(quads) + _mm256_extractf128_ps(quads, 1);
}

APEX_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
APEX_INLINE float max_lane(Vec values) {
  Quad best = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
  best = _mm_max_ps(best, _mm_movehl_ps(best, best));
  return std::max(best[0], best[1]);
}
APEX_INLINE Vec sqrt(Vec values) { return _mm256_sqrt_ps(values); }
APEX_INLINE Quad sqrt(Quad values) { return _mm_sqrt_ps(values); }

}  // namespace apex
