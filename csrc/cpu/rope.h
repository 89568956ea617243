// The rotation behind every RoPE variant.
#pragma once

#include "pairs.h"

namespace apex {

// Evenly spaced rows that turn by the same angles. The steps are in elements.
struct Heads {
  int64_t count = 1, from_step = 0, to_step = 0;
};

// Turns channel i together with channel i + half: each becomes itself times `own` plus its partner times
// `partner`. Forward, those are the cosines, and the sines with the first half negated. Works in place too.
template <class In, class Out>
APEX_INLINE void rotate(const In* from, const float* own, const float* partner, int64_t half, Out* to,
                        const Heads heads = {}) {
  // Channels outermost, so that their factors stay in registers.
  const auto turn = [&](int64_t i, auto part) APEX_BODY {
    const auto own_first = load(own + i, part), own_second = load(own + half + i, part);
    const auto partner_first = load(partner + i, part), partner_second = load(partner + half + i, part);
    const In* x = from + i;
    Out* y = to + i;
    for (int64_t head = 0; head < heads.count; ++head, x += heads.from_step, y += heads.to_step) {
      const auto first = load(x, part), second = load(x + half, part);
      store(y, first * own_first + second * partner_first, part);
      store(y + half, second * own_second + first * partner_second, part);
    }
  };
  int64_t paired = 0;
  for (; paired + kPairLanes <= half; paired += kPairLanes) turn(paired, FullPair{});
  for_vectors(half - paired, [&](int64_t i, auto part) APEX_BODY { turn(paired + i, part); });
}

}  // namespace apex
