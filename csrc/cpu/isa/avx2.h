// AVX2 with FMA and F16C. See simd.h.
#pragma once

#include <immintrin.h>

namespace apex {

APEX_INLINE Vec load(const float* from, Full) { return _mm256_loadu_ps(from); }
APEX_INLINE Vec load(const BFloat16* from, Full) {
  const Bits upper_halves = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                             0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  return Vec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from)),
                                 __m256i(upper_halves)));
}
APEX_INLINE Vec load(const Half* from, Full) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}

APEX_INLINE void store(float* to, Vec values, Full) { _mm256_storeu_ps(to, values); }
APEX_INLINE void store(BFloat16* to, Vec values, Full) {
  const __m256i words = __m256i(round_to_bfloat16(values) >> 16);
  _mm_storeu_si128((__m128i*)to,
                   _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
}
APEX_INLINE void store(Half* to, Vec values, Full) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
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
