// What the forward and backward of LayerNorm and RMSNorm share.
//
// Both take a tile of rows that fits the first-level cache through two passes, one that reduces the rows and
// one that writes them. The first prefetches the tile's output and the second the next tile's input, so that
// memory is busy throughout, as it is in a copy.
#pragma once

#include "memory.h"
#include "pairs.h"
#include "rows.h"

namespace apex {

constexpr int kTileRows = RowCursor::kValidRows;

// Rows go four at a time: they share the loads of the parameters, and fill a Quad with their sums.
constexpr int kGroup = 4;

inline int rows_per_tile(int64_t row_bytes) {
  return kGroup * std::clamp<int64_t>(8192 / (kGroup * row_bytes), 1, kTileRows / kGroup);
}

// Calls `body(first row, std::integral_constant<int, rows in the group>)`.
template <class Body>
APEX_INLINE void for_row_groups(int rows, Body&& body) {
  int row = 0;
  for (; row + kGroup <= rows; row += kGroup) body(row, std::integral_constant<int, kGroup>{});
  for (; row < rows; ++row) body(row, std::integral_constant<int, 1>{});
}

template <int n>
APEX_INLINE Quad sum_group(const Vec* sums) {
  return sum_each(sums[0], sums[1 % n], sums[2 % n], sums[3 % n]);
}

// Stores `result(k)` into row k. All loads come first: one that follows a store to the same place in another
// page waits for it.
template <int n, class T, class Part, class Result>
APEX_INLINE void store_group(T* to, int64_t width, Part part, Result&& result) {
  Pair results[n];
  unrolled<n>([&](int k) APEX_BODY { results[k] = result(k); });
  unrolled<n>([&](int k) APEX_BODY { store(to + k * width, results[k], part); });
}

// Prefetches `n` rows, a pair of vectors of each per step. Adjacent rows are fetched in the order of their
// addresses, since main memory serves one stream nearly twice as fast as four.
template <class T, int n>
class Prefetcher {
 public:
  APEX_INLINE Prefetcher(const void* row, int64_t row_step, int64_t rows_ahead, int64_t width)
      : at_(reinterpret_cast<intptr_t>(row) + row_step * rows_ahead),
        between_rows_(row_step == width * int64_t{sizeof(T)} ? kBytes : row_step),
        per_step_(row_step == width * int64_t{sizeof(T)} ? n * kBytes : kBytes) {}

  APEX_INLINE void step() {
    unrolled<n>([&](int k) APEX_BODY {
      for (int line = 0; line < kBytes; line += kCacheLine)
        prefetch(reinterpret_cast<void*>(at_), k * between_rows_ + line);
    });
    at_ += per_step_;
  }

 private:
  static constexpr int kBytes = kPairLanes * sizeof(T);
  intptr_t at_, between_rows_, per_step_;
};

// Calls `body(A{}, B{}, std::bool_constant<rms>{})` with the element types of two dtypes.
template <class Body>
APEX_INLINE auto with_norm_types(DType first, DType second, bool rms, Body&& body) {
  return with_float_type(first, [&](auto a) {
    return with_float_type(
        second, [&](auto b) { return rms ? body(a, b, std::true_type{}) : body(a, b, std::false_type{}); });
  });
}

}  // namespace apex
