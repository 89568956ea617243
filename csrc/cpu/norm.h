// What the forward and backward of LayerNorm and RMSNorm share.
#pragma once

#include "simd.h"

namespace apex {

// Rows go four at a time: they share the loads of the parameters, hide each other's latency, and fill a Quad
// with their statistics. Calls `body(row, std::integral_constant<int, rows in the group>)`.
template <class Body>
APEX_INLINE void for_row_groups(int64_t begin, int64_t end, Body&& body) {
  for (; begin + 4 <= end; begin += 4) body(begin, std::integral_constant<int, 4>{});
  for (; begin < end; ++begin) body(begin, std::integral_constant<int, 1>{});
}

template <int n>
APEX_INLINE Quad sum_group(const Vec* sums) {
  if constexpr (n == 4) return sum_each(sums[0], sums[1], sums[2], sums[3]);
  return sum_each(sums[0], sums[0], sums[0], sums[0]);
}

// How far ahead of a group's rows to prefetch, in bytes: a whole number of groups, and at least a page.
inline int64_t prefetch_distance(int64_t row_step) { return 4 * row_step * (row_step < 512 ? 4 : 1); }

// Calls `body(A{}, B{}, std::bool_constant<rms>{})` with the element types of two dtypes.
template <class Body>
APEX_INLINE auto with_norm_types(DType first, DType second, bool rms, Body&& body) {
  return with_float_type(first, [&](auto a) {
    return with_float_type(
        second, [&](auto b) { return rms ? body(a, b, std::true_type{}) : body(a, b, std::false_type{}); });
  });
}

}  // namespace apex
