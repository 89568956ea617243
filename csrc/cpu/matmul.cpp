#include "matmul.h"

namespace apex {
namespace {

// A tile's sums, four vectors a row, and its weights have to fit the registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileRows = 6;
#else
constexpr int kTileRows = 2;
#endif

constexpr int64_t kLongBlock = 256;  // terms

// Spreads the prefetches of a region evenly over a number of steps.
class RegionPrefetcher {
 public:
  RegionPrefetcher(const Region& region, int64_t steps)
      : at_(reinterpret_cast<intptr_t>(region.data)),
        run_end_(at_ + region.run_bytes),
        pitch_(region.pitch),
        gap_(region.pitch - region.run_bytes),
        step_bytes_((region.run_bytes * region.runs + steps - 1) / steps) {}

  APEX_INLINE void step() {
    const char* at = reinterpret_cast<const char*>(at_);
    __builtin_prefetch(at);
    if (step_bytes_ > kCacheLine) {
      __builtin_prefetch(at + kCacheLine);
      if (step_bytes_ > 2 * kCacheLine) {
        __builtin_prefetch(at + 2 * kCacheLine);
        __builtin_prefetch(at + 3 * kCacheLine);
      }
    }
    at_ += step_bytes_;
    if (at_ >= run_end_) {
      at_ += gap_;
      run_end_ += pitch_;
    }
  }

 private:
  intptr_t at_, run_end_, pitch_, gap_, step_bytes_;
};

// Multiplies `count` rows, at most `n`, from their `term` on, with a block of whole tiles and steps.
template <int n, class Layout>
void multiply_rows(int count, const typename Layout::Activation* const* rows, int64_t term,
                   const Matrix<Layout>& block, typename Layout::Sum* to, int64_t pitch,
                   RegionPrefetcher& shared) {
  if constexpr (n > 1) {
    if (count < n) return multiply_rows<n - 1>(count, rows, term, block, to, pitch, shared);
  }
  RegionPrefetcher prefetcher = shared;  // a local can stay in registers
  const char* const data = block.data;
  const Extent size = block.size;
  const Strides strides = block.strides;
  const int64_t step_bytes = Layout::kDepth / Layout::kTermGroup * strides.term;
  const typename Layout::Activation* x[n];
  unrolled<n>([&](int m) APEX_BODY { x[m] = rows[m] + term; });

  for (int64_t column = 0; column < size.columns; column += Layout::kColumns) {
    typename Layout::Sums sums[n][4];
    unrolled<n>([&](int m) APEX_BODY {
      unrolled<4>([&](int k) APEX_BODY { sums[m][k] = decltype(+sums[m][k]){}; });
    });
    const char* step = data + column / Layout::kColumnGroup * strides.column;
    int64_t i = 0;
    do {
      prefetcher.step();
      unrolled<Layout::kParts>([&](int part) APEX_BODY {
        Bits weights[4];
        unrolled<4>([&](int k) APEX_BODY { weights[k] = Layout::weights(step, strides, part, k); });
        unrolled<n>([&](int m) APEX_BODY {
          const Bits values = Layout::activations(x[m] + i, part);
          unrolled<4>([&](int k) APEX_BODY { sums[m][k] = Layout::add(sums[m][k], weights[k], values); });
        });
      });
      step += step_bytes;
    } while ((i += Layout::kDepth) < size.terms);
    unrolled<n>([&](int m) APEX_BODY { unrolled<4>([&](int k) APEX_BODY { settle(sums[m][k]); }); });
    unrolled<n>([&](int m) APEX_BODY { Layout::finish(to + m * pitch + column, sums[m], term == 0); });
  }
  shared = prefetcher;
}

}  // namespace

template <class Layout>
Multiplier<Layout>::Multiplier(std::vector<const Activation*> rows, Blocking blocking)
    : rows_(std::move(rows)),
      blocking_(blocking),
      sums_pitch_(round_up(blocking.band, 64) + 16),
      sums_(rows_.size() * sums_pitch_) {}

template <class Layout>
template <class Body>
void Multiplier<Layout>::for_blocks(const Matrix<Layout>& matrix, const Body& body) const {
  for (int64_t band = 0; band < matrix.size.columns; band += blocking_.band) {
    const int64_t band_end = std::min(band + blocking_.band, matrix.size.columns);
    for (int64_t term = 0; term < matrix.size.terms; term += blocking_.block.terms) {
      for (int64_t column = band; column < band_end; column += blocking_.block.columns) {
        body(matrix.part(column, term, blocking_.block), column, term);
      }
    }
  }
}

template <class Layout>
void Multiplier<Layout>::plan(const Matrix<Layout>& matrix, ReadPlan& reads) const {
  for_blocks(matrix, [&](const Matrix<Layout>& block, int64_t, int64_t) { reads.add(block.region()); });
}

template <class Layout>
void Multiplier<Layout>::multiply(const Matrix<Layout>& matrix, ReadPlan& reads, const Consumer& consume) {
  for_blocks(matrix, [&](const Matrix<Layout>& block, int64_t column, int64_t term) {
    const bool last = term + block.size.terms == matrix.size.terms;
    const int64_t whole = block.size.terms / Layout::kDepth * Layout::kDepth;
    if (whole == block.size.terms || whole < kLongBlock || blocking_.copy) {
      multiply_block(block, column, term, reads.advance(), last ? &consume : nullptr);
    } else {  // only the last, partial step has to be copied
      multiply_block(block.part(0, 0, {block.size.columns, whole}), column, term, reads.advance(), nullptr);
      multiply_block(block.part(0, whole, block.size), column, term + whole, {}, &consume);
    }
  });
}

template <class Layout>
void Multiplier<Layout>::multiply_block(Matrix<Layout> block, int64_t column, int64_t term,
                                        const Region& next, const Consumer* consume) {
  const int64_t columns = block.size.columns, rows = rows_.size();
  const Extent whole = {round_up(columns, Layout::kColumns), round_up(block.size.terms, Layout::kDepth)};
  const bool ragged = whole.columns != columns || whole.terms != block.size.terms;
  if (blocking_.copy || ragged) block = gathered(block, whole, ragged);
  const int64_t groups = (rows + kTileRows - 1) / kTileRows;
  RegionPrefetcher prefetcher(next,
                              groups * (whole.columns / Layout::kColumns) * (whole.terms / Layout::kDepth));
  for (int64_t group = 0, row = 0; group < groups; ++group) {
    const int count = (rows - row + groups - group - 1) / (groups - group);
    Sum* sums = &sums_[row * sums_pitch_ + column % blocking_.band];
    multiply_rows<kTileRows>(count, &rows_[row], term, block, sums, sums_pitch_, prefetcher);
    for (int k = 0; consume && k < count; ++k) (*consume)(row + k, column, columns, sums + k * sums_pitch_);
    row += count;
  }
}

// A copy of the block, filled up to `whole` with zeros.
template <class Layout>
Matrix<Layout> Multiplier<Layout>::gathered(const Matrix<Layout>& block, Extent whole, bool ragged) {
  Matrix<Layout> copy = {nullptr, whole, block.strides};
  const Region from = block.region(), to = copy.region();
  const int64_t pitch = round_up(to.run_bytes, kCacheLine) | kCacheLine;  // odd, to use every cache set
  if (pitch * to.runs > copy_bytes_) copy_ = Scratch<char>(copy_bytes_ = pitch * to.runs);
  for (int64_t run = 0; run < to.runs; ++run) {
    const int64_t bytes = run < from.runs ? from.run_bytes : 0;
    if (bytes) std::memcpy(&copy_[run * pitch], from.data + run * from.pitch, bytes);
    if (ragged) std::memset(&copy_[run * pitch + bytes], 0, to.run_bytes - bytes);
  }
  copy.data = copy_.get();
  (block.columns_are_inner() ? copy.strides.term : copy.strides.column) = pitch;
  return copy;
}

template class Multiplier<StripLayout<int8_t>>;
template class Multiplier<StripLayout<BFloat16>>;
template class Multiplier<StripLayout<Half>>;
template class Multiplier<LinearLayout<BFloat16>>;
template class Multiplier<LinearLayout<Half>>;
template class Multiplier<LinearLayout<float>>;
template class Multiplier<TransposedLayout<BFloat16>>;
template class Multiplier<TransposedLayout<Half>>;
template class Multiplier<TransposedLayout<float>>;

}  // namespace apex
