// SSE2, which every x86-64 processor has. See simd.h.
#pragma once

#include <emmintrin.h>

namespace apex {

// Four 16-bit words, in the upper halves of the lanes.
APEX_INLINE Bits load_words(const void* from) {
  return Bits(_mm_unpacklo_epi16(_mm_setzero_si128(), _mm_loadl_epi64((const __m128i*)from)));
}
APEX_INLINE void store_words(void* to, Bits words) {
  const __m128i shifted = __m128i(IntVec(words) >> 16);
  _mm_storel_epi64((__m128i*)to, _mm_packs_epi32(shifted, shifted));
}

// float16 has to be converted by hand. Subnormals go through a float addition, which aligns and rounds them.
constexpr uint32_t kSign = 0x80000000, kRebias = (127 - 15) << 23;

__attribute__((noinline)) inline Vec widen_half(Bits words) {
  const Bits magnitude = (words & ~kSign) >> 3, normal = magnitude + kRebias;
  const Bits subnormal = Bits(Vec(normal + (1 << 23)) - 0x1p-14f);
  const IntVec exponent = IntVec(magnitude >> 23);
  return Vec((words & kSign) | (exponent == 0 ? subnormal : exponent == 31 ? normal + kRebias : normal));
}

__attribute__((noinline)) inline Bits narrow_to_half(Vec values) {
  const Bits bits = Bits(values) & ~kSign;
  const Vec magnitude = Vec(bits);
  const Bits normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13, subnormal = Bits(magnitude + 0.5f);
  const Bits special = magnitude == magnitude ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  return (Bits(values) & kSign) | (magnitude < 0x1p-14f  ? subnormal
                                   : magnitude < 0x1p16f ? normal
                                                         : special)
                                      << 16;
}

APEX_INLINE Vec load(const float* from, Full) { return _mm_loadu_ps(from); }
APEX_INLINE Vec load(const BFloat16* from, Full) { return Vec(load_words(from)); }
APEX_INLINE Vec load(const Half* from, Full) { return widen_half(load_words(from)); }

APEX_INLINE void store(float* to, Vec values, Full) { _mm_storeu_ps(to, values); }
APEX_INLINE void store(BFloat16* to, Vec values, Full) { store_words(to, round_to_bfloat16(values)); }
APEX_INLINE void store(Half* to, Vec values, Full) { store_words(to, narrow_to_half(values)); }

APEX_INLINE IntVec load_bytes(const uint8_t* from, Full) {
  int32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  const __m128i zero = _mm_setzero_si128();
  return IntVec(_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(bytes), zero), zero));
}

APEX_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = _mm_unpacklo_ps(a, b) + _mm_unpackhi_ps(a, b);
  const Vec cd = _mm_unpacklo_ps(c, d) + _mm_unpackhi_ps(c, d);
  return _mm_movelh_ps(ab, cd) + _mm_movehl_ps(cd, ab);
}

APEX_INLINE Vec max(Vec a, Vec b) { return _mm_max_ps(a, b); }
APEX_INLINE float max_lane(Vec values) {
  const Vec best = max(values, _mm_movehl_ps(values, values));
  return std::max(best[0], best[1]);
}
APEX_INLINE Vec sqrt(Vec values) { return _mm_sqrt_ps(values); }

}  // namespace apex
