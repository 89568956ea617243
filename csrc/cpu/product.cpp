// The matrix products of a dense layer, for the shapes and dtypes at which the platform's library is slow.
#include <cmath>

#include "matmul.h"
#include "pairs.h"
#include "parallel.h"

namespace apex {
namespace {

constexpr int64_t kBlockBytes = 128 << 10;  // two blocks fit any second-level cache
constexpr int64_t kFewTerms = 32;           // up to here, the time goes into writing the output

// Receives a range of one row of the product. Whole vectors may be read.
using Writer = std::function<void(int64_t row, int64_t column, int64_t width, const float* sums)>;

// The size, a multiple of `step`, that cuts `count` evenly into the fewest pieces of about `limit` at most.
int64_t even_piece(int64_t count, int64_t limit, int64_t step) {
  const int64_t pieces = (count + limit - 1) / limit;
  return round_up((count + pieces - 1) / pieces, step);
}

template <class T>
Blocking blocking(const Matrix<LinearLayout<T>>& matrix, int64_t rows) {
  // Memory serves long runs of weights fastest, but the activations for a run must stay in the first cache.
  const int64_t longest = (16 << 10) / (rows * sizeof(typename Dot<T>::Activation));
  const int64_t terms = even_piece(matrix.size.terms, std::max<int64_t>(longest, 2048 / sizeof(T)), 32);
  const int64_t columns = std::min<int64_t>(round_up(kBlockBytes / sizeof(T) / terms, 4), 256);
  return {{columns, terms}, columns, false};
}

template <class T>
Blocking blocking(const Matrix<TransposedLayout<T>>& matrix, int64_t rows) {
  const Extent size = matrix.size;
  if (size.terms <= kFewTerms) {
    const int64_t columns = even_piece(size.columns, 4096, 64);
    return {{columns, round_up(size.terms, 2)}, columns, false};
  }
  if (rows <= 16) {  // long runs of a few rows of the matrix, which memory serves fastest
    const int64_t columns = even_piece(size.columns, 2048 / sizeof(T), 64);
    return {{columns, 16}, 4 * columns, false};
  }
  const int64_t columns = even_piece(size.columns, 256, 64);
  return {{columns, even_piece(size.terms, kBlockBytes / 256 / sizeof(T), 2)}, columns, true};
}

// Copies a square of 16 bytes a side. Each round interleaves the first half of the vectors with the second.
template <class T>
APEX_INLINE void transpose(const T* from, int64_t from_pitch, T* to, int64_t to_pitch) {
  constexpr int n = 16 / sizeof(T);
  using Line = Vector<std::conditional_t<n == 4, int32_t, int16_t>, n>;
  Line lines[n], next[n], low;
  unrolled<n>(
      [&](int k) APEX_BODY { lines[k] = load_raw<Line>(from + k * from_pitch), low[k] = k / 2 + k % 2 * n; });
  unrolled<n == 4 ? 2 : 3>([&](int) APEX_BODY {
    unrolled<n>([&](int k) APEX_BODY {
      next[k] = __builtin_shuffle(lines[k / 2], lines[k / 2 + n / 2], k % 2 ? low + n / 2 : low);
    });
    unrolled<n>([&](int k) APEX_BODY { lines[k] = next[k]; });
  });
  unrolled<n>([&](int k) APEX_BODY { std::memcpy(to + k * to_pitch, &lines[k], 16); });
}

template <class T, class Activation>
void read_rows(const Tensor& left, int64_t first, int64_t count, const ActivationRows<Activation>& to) {
  const T* from = left.as<T>() + first * left.stride(0);
  const int64_t terms = left.size(1), row_step = left.stride(0), term_step = left.stride(1);
  if (term_step == 1) {
    for (int64_t row = 0; row < count; ++row) convert(from + row * row_step, to[row], terms);
  } else {
    // A few terms of every row at a time, so that a transposed matrix is read once.
    constexpr int64_t kTerms = 32, kSide = 16 / sizeof(T);
    T gathered[kSide][kTerms];
    for (int64_t term = 0; term < terms; term += kTerms) {
      const int64_t length = std::min(kTerms, terms - term);
      for (int64_t row = 0; row < count; row += kSide) {
        const int64_t height = std::min(kSide, count - row);
        const T* corner = from + row * row_step + term * term_step;
        int64_t i = 0;
        for (; row_step == 1 && height == kSide && i + kSide <= length; i += kSide) {
          transpose(corner + i * term_step, term_step, &gathered[0][i], kTerms);
        }
        for (; i < length; ++i) {
          for (int64_t k = 0; k < height; ++k) gathered[k][i] = corner[k * row_step + i * term_step];
        }
        if (row * sizeof(T) % kCacheLine == 0) {
          for (i = 0; i < kTerms; ++i) prefetch(corner, (kTerms + i) * term_step * sizeof(T));
        }
        for (int64_t k = 0; k < height; ++k) {
          if constexpr (std::is_same_v<T, Activation>) {
            std::memcpy(to[row + k] + term, gathered[k], sizeof gathered[k]);  // `pad` clears any excess
          } else {
            convert(gathered[k], to[row + k] + term, length);
          }
        }
      }
    }
  }
  for (int64_t row = 0; row < count; ++row) to.pad(row);
}

// A thread copies its rows of `left` and its columns of `right`, so with many threads its share should be
// about square. A row that has to be gathered costs as much as several columns.
int64_t most_batch_rows(const Tensor& left, int64_t columns) {
  if (left.size(1) <= kFewTerms) return 24;
  const bool gathers = left.stride(1) != 1;
  const double share = double(left.size(0)) * columns / omp_get_max_threads();
  return std::clamp<int64_t>(std::sqrt(gathers ? share / 8 : share), gathers ? 24 : 48, 144);
}

template <class T, class Layout>
void multiply(const Tensor& left, const Matrix<Layout>& right, const Writer& write) {
  const int64_t rows = left.size(0), columns = right.size.columns, terms = right.size.terms;
  constexpr int64_t kStrip = 64;
  const int64_t batch_rows =
      std::min(rows, even_piece(rows, most_batch_rows(left, columns), left.stride(1) == 1 ? 6 : 24));
  const int64_t batches = (rows + batch_rows - 1) / batch_rows, strips = (columns + kStrip - 1) / kStrip;
  // A unit of work is a strip of columns for a batch of rows.
  parallel_for(batches * strips, terms * kStrip * (batch_rows + 4) / 32, [&](int64_t begin, int64_t end) {
    const ActivationRows<typename Layout::Activation> activations(batch_rows, terms);
    for (int64_t batch = begin / strips; batch * strips < end; ++batch) {
      const int64_t first_row = batch * batch_rows, count = std::min(batch_rows, rows - first_row);
      const int64_t first = kStrip * std::max<int64_t>(begin - batch * strips, 0);
      const Matrix<Layout> share = right.part(first, 0, {kStrip * (end - batch * strips) - first, terms});
      const auto consume = [&](int64_t row, int64_t column, int64_t width, const float* sums) {
        write(first_row + row, first + column, width, sums);
      };
      read_rows<T>(left, first_row, count, activations);
      Multiplier<Layout> multiplier(activations.pointers(0, count), blocking(share, count));
      ReadPlan reads;
      multiplier.plan(share, reads);
      multiplier.multiply(share, reads, std::ref(consume));
    }
  });
}

template <class T>
Matrix<TransposedLayout<T>> contiguous_matrix(const Tensor& matrix) {
  constexpr int64_t kBytes = sizeof(T);
  return {matrix.data, {matrix.size(1), matrix.size(0)}, {16 * kBytes, matrix.size(1) * kBytes}};
}

// output = left · right + bias. `right` has more than 16 columns, and it or its transpose is contiguous.
void product(const Tensor& left, const Tensor& right, Buffer bias, Buffer output) {
  const int64_t terms = right.size(0), columns = right.size(1);
  advise_huge_pages(output.data, left.size(0) * columns * size_of(output.dtype));
  with_float_type(left.dtype, [&](auto type) {
    using T = decltype(type);
    const Writer write = [&](int64_t row, int64_t column, int64_t width, const float* sums) {
      T* to = output.as<T>() + row * columns + column;
      const T* added = bias ? bias.as<T>() + column : nullptr;
      for_pairs(width, [&](int64_t i, auto part) APEX_BODY {
        const Pair values = load(sums + i, part);
        store(to + i, added ? values + load(added + i, part) : values, part);
      });
    };
    if (right.stride(1) == 1) return multiply<T>(left, contiguous_matrix<T>(right), write);
    constexpr int64_t kBytes = sizeof(T);
    multiply<T>(left, Matrix<LinearLayout<T>>{right.data, {columns, terms}, {terms * kBytes, kBytes}}, write);
  });
}
APEX_KERNEL(product);

// total += left · right, in float32. `right` has more than 16 columns; it and `total` are contiguous.
void add_product(const Tensor& left, const Tensor& right, Buffer total) {
  const int64_t terms = right.size(0), columns = right.size(1);
  const Writer add = [&](int64_t row, int64_t column, int64_t width, const float* sums) {
    float* to = total.as<float>() + row * columns + column;
    for_vectors(width, [&](int64_t i, auto part)
                           APEX_BODY { store(to + i, load(to + i, part) + load(sums + i), part); });
  };
  const int64_t step = even_piece(terms, 1024, 32);  // which bounds the copy of `left`
  for (int64_t first = 0; first < terms; first += step) {
    Tensor part = left;
    part.data += first * left.stride(1) * size_of(left.dtype);
    part.dims[1].size = std::min(step, terms - first);
    with_float_type(left.dtype, [&](auto type) {
      using T = decltype(type);
      multiply<T>(part, contiguous_matrix<T>(right).part(0, first, {columns, step}), add);
    });
  }
}
APEX_KERNEL(add_product);

// For an output that torch's product is about to fill.
void advise_output(Buffer output, int64_t bytes) { advise_huge_pages(output.data, bytes); }
APEX_KERNEL(advise_output);

bool is_amd_processor() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}
APEX_KERNEL(is_amd_processor);

}  // namespace
}  // namespace apex
