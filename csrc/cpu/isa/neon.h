// NEON, which every aarch64 processor has. See simd.h.
#pragma once

#include <arm_neon.h>

namespace apex {

APEX_INLINE Vec load(const float* from, Full) { return vld1q_f32(from); }
APEX_INLINE Vec load(const BFloat16* from, Full) { return Vec(vshll_n_u16(vld1_u16(&from->bits), 16)); }
APEX_INLINE Vec load(const Half* from, Full) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
}

APEX_INLINE void store(float* to, Vec values, Full) { vst1q_f32(to, values); }
APEX_INLINE void store(BFloat16* to, Vec values, Full) {
  vst1_u16(&to->bits, vshrn_n_u32(round_to_bfloat16(values), 16));
}
APEX_INLINE void store(Half* to, Vec values, Full) {
  vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

APEX_INLINE IntVec load_bytes(const uint8_t* from, Full) {
  uint32_t bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return IntVec(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes)))));
}

APEX_INLINE Quad sum_each(Vec a, Vec b, Vec c, Vec d) {
  return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

APEX_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
APEX_INLINE float max_lane(Vec values) { return vmaxvq_f32(values); }
APEX_INLINE Vec sqrt(Vec values) { return vsqrtq_f32(values); }

}  // namespace apex
