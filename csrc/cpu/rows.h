// A tensor of any strides, as a sequence of rows along its last dimension.
#pragma once

#include "kernel.h"
#include "memory.h"
#include "simd.h"

namespace apex {

struct Rows {
  explicit Rows(const Tensor& tensor);

  char* data;
  int64_t element_size, count = 1;
  Dim columns;
  std::vector<Dim> outer;  // innermost first, merged where strides allow; never empty
};

// Walks the rows from `first` on. A row whose elements are apart is gathered into scratch space, where the
// last `kValidRows` rows stay readable; other rows may be written too.
class RowCursor {
 public:
  static constexpr int kValidRows = 32;

  RowCursor(const Rows& rows, int64_t first) : rows_(rows), run_end_(first) {}

  // How many of the next rows are evenly spaced: at least one.
  APEX_INLINE int64_t run() {
    if (__builtin_expect(left_ == 0, false)) start_run();
    return left_;
  }

  // The first of the next `count` rows, which must be of one run.
  template <class T>
  APEX_INLINE T* next(int64_t count = 1) {
    left_ = run() - count;
    char* row = at_;
    at_ += count * step_;
    return reinterpret_cast<T*>(row);
  }

  template <class T>
  APEX_INLINE void take(int count, T** rows) {
    if (left_ < count) {
      for (int k = 0; k < count; ++k) rows[k] = next<T>();
      return;
    }
    char* at = next<char>(count);
    const int64_t step = step_;
    for (int k = 0; k < count; ++k, at += step) rows[k] = reinterpret_cast<T*>(at);
  }

  // Bytes from one row to the next, as long as the run of evenly spaced rows lasts.
  int64_t step() const { return step_; }

 private:
  void start_run();

  const Rows& rows_;
  char* at_ = nullptr;
  int64_t step_ = 0, left_ = 0, run_end_, next_slot_ = 0;
  Scratch<char> gathered_;
};

// Converts `count` elements, `stride` apart from element `offset` on, to floats.
void widen(const Buffer& from, int64_t offset, int64_t stride, int64_t count, float* to);

// A 1-D parameter as contiguous floats, without a copy if it already is. If absent, `fallback` throughout.
class Floats {
 public:
  Floats(const Tensor& tensor, int64_t count, float fallback);
  const float* get() const { return values_; }

 private:
  Scratch<float> copy_;
  const float* values_;
};

// Sums over rows, per column: each thread adds to floats of its own, which move to doubles now and then so
// that the error does not grow with the number of rows.
class ColumnSums {
 public:
  ColumnSums(int parts, int64_t width);

  // Where a part adds its next `rows` rows; whole pairs of vectors may be stored.
  float* accumulator(int part, int rows) {
    Part& mine = parts_[part];
    if (mine.rows == 0 || mine.rows >= kRowsPerFlush) flush(mine);
    mine.rows += rows;
    return mine.recent.get();
  }

  // Once every part has had rows.
  void write(const Buffer& to);

 private:
  static constexpr int kRowsPerFlush = 128;
  struct alignas(kCacheLine) Part {
    Scratch<float> recent;
    std::vector<double> earlier;
    int rows = 0;
  };
  void flush(Part& part) const;

  int64_t width_;
  std::vector<Part> parts_;
};

}  // namespace apex
