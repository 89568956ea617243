// Elementary functions of vectors, to within a few units in the last place. The polynomials are minimax fits.
#pragma once

#include <cmath>

#include "simd.h"

namespace apex {

constexpr float kLog2E = 1.44269504f;

// 2^x for x <= 0. A NaN stays one; a result that would be subnormal, and so slow, is 0.
APEX_INLINE Vec exp2_nonpositive(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves round(x), as an exponent, in the low bits
  const Vec rounded = x + kRounder, f = x - (rounded - kRounder);
  const Vec power =
      1 + f * (0.693146978f +
               f * (0.24022242f + f * (0.0555073376f + f * (0.00967151798f + f * 0.00132647423f))));
  return x < -125.0f ? Vec{} : power * Vec(Bits(rounded) << 23);
}

struct SinCos {
  Vec sin, cos;
};

inline SinCos sin_cos(Vec angles) {
  SinCos result;
  if (max_lane(abs(angles) < 0x1p27f ? Vec{} : splat(1)) > 0) {  // too large to reduce in doubles, or NaN
    for (int lane = 0; lane < kLanes; ++lane) {
      result.sin[lane] = std::sin(angles[lane]);
      result.cos[lane] = std::cos(angles[lane]);
    }
    return result;
  }
  const DoubleVec quarter_turns = __builtin_convertvector(angles, DoubleVec) * M_2_PI;
  const DoubleVec whole = quarter_turns + 0x1.8p52 - 0x1.8p52;
  const Bits quadrant = Bits(__builtin_convertvector(whole, IntVec));
  const Vec f = __builtin_convertvector(quarter_turns - whole, Vec), s = f * f;
  const Vec sin = f * (1.57079632f + s * (-0.64596346f + s * (0.0796800315f + s * -0.00460165395f)));
  const Vec cos = 1 + s * (-1.23370054f + s * (0.253669244f + s * (-0.0208602883f + s * 0.000904021173f)));
  const IntVec even = (quadrant & 1) == 0;
  result.sin = Vec(Bits(even ? sin : cos) ^ (quadrant & 2) << 30);
  result.cos = Vec(Bits(even ? cos : sin) ^ ((quadrant + 1) & 2) << 30);
  return result;
}

}  // namespace apex
