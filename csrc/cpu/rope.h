// The rotation behind every RoPE variant.
#pragma once

#include "memory.h"
#include "pairs.h"

namespace apex {

// Evenly spaced rows that turn by the same angles. The steps are in elements.
struct Heads {
  int64_t count = 1, from_step = 0, to_step = 0;
  int64_t ahead = 0;  // how many rows further on to prefetch
};

// Turns channel i together with channel i + half: each becomes itself times `own` plus its partner times
// `partner`. Forward, those are the cosines, and the sines with the first half negated. Works in place too.
template <class In, class Out>
APEX_INLINE void rotate(const In* from, const float* own, const float* partner, int64_t half, Out* to,
                        const Heads heads = {}) {
  const int64_t from_ahead = heads.ahead * heads.from_step * sizeof(In);
  const int64_t to_ahead = heads.ahead * heads.to_step * sizeof(Out);
  // Channels outermost, so that their factors stay in registers.
  const auto turn = [&](int64_t i, auto part) APEX_BODY {
    const auto own_first = load(own + i, part), own_second = load(own + half + i, part);
    const auto partner_first = load(partner + i, part), partner_second = load(partner + half + i, part);
    const In* x = from + i;
    Out* y = to + i;
    for (int64_t head = 0; head < heads.count; ++head, x += heads.from_step, y += heads.to_step) {
      for (size_t line = 0; line < sizeof own_first / sizeof(float) * sizeof(In); line += kCacheLine) {
        prefetch(x, from_ahead + line), prefetch(x + half, from_ahead + line);
        prefetch(y, to_ahead + line), prefetch(y + half, to_ahead + line);
      }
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
