// The rotation behind every RoPE variant.
#pragma once

#include "pairs.h"

namespace apex {

// Turns channel i together with channel i + half: each becomes itself times `own` plus its partner times
// `partner`. Forward, those are the cosines, and the sines with the first half negated. Works in place too.
template <class In, class Out>
APEX_INLINE void rotate(const In* from, const float* own, const float* partner, int64_t half, Out* to) {
  for_pairs(half, [&](int64_t i, auto part) APEX_BODY {
    const int64_t j = i + half;
    const Pair first = load(from + i, part), second = load(from + j, part);
    const Pair new_first = first * load(own + i, part) + second * load(partner + i, part);
    const Pair new_second = second * load(own + j, part) + first * load(partner + j, part);
    store(to + i, new_first, part);
    store(to + j, new_second, part);
  });
}

}  // namespace apex
