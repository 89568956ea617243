// Rows of activations times a weight matrix that is used as it lies in memory.
//
// With few rows the time goes into reading the weights, so they are read once, a cache-sized block at a time,
// and the arithmetic on each block carries the prefetches for the next one, in address order.
#pragma once

#include <functional>
#include <vector>

#include "matmul_layouts.h"
#include "memory.h"

namespace apex {

// Evenly spaced runs of bytes.
struct Region {
  const char* data = nullptr;
  int64_t run_bytes = 0, runs = 0, pitch = 0;
};

struct Extent {
  int64_t columns, terms;
};

template <class Layout>
struct Matrix {
  const char* data;
  Extent size;
  Strides strides;

  // What lies from a position on, up to `limit`.
  Matrix part(int64_t column, int64_t term, Extent limit) const {
    return {data + column / Layout::kColumnGroup * strides.column + term / Layout::kTermGroup * strides.term,
            {std::min(limit.columns, size.columns - column), std::min(limit.terms, size.terms - term)},
            strides};
  }
  bool columns_are_inner() const { return strides.column < strides.term; }
  Region region() const {
    const int64_t terms = size.terms / Layout::kTermGroup;
    if (columns_are_inner())
      return {data, size.columns * strides.column / Layout::kColumnGroup, terms, strides.term};
    return {data, terms * strides.term, size.columns / Layout::kColumnGroup, strides.column};
  }
};

struct Blocking {
  Extent block;
  int64_t band;  // how many columns are finished before the next begin: a multiple of the block's
  bool copy;     // whether a block is used often enough to be worth gathering into one place first
};

// The blocks that a thread is going to read, in order.
class ReadPlan {
 public:
  void add(const Region& block) { blocks_.push_back(block); }
  // Takes up a block, and returns the one after it.
  Region advance() { return ++position_ < blocks_.size() ? blocks_[position_] : Region{}; }

 private:
  std::vector<Region> blocks_;
  size_t position_ = 0;
};

// One thread's products of one layout, with their scratch space. matmul.cpp lists the layouts.
template <class Layout>
class Multiplier {
 public:
  using Activation = typename Layout::Activation;
  using Sum = typename Layout::Sum;
  // Receives the sums of one row for a range of columns, rows in order. Whole vectors may be read.
  using Consumer = std::function<void(int64_t row, int64_t column, int64_t columns, const Sum* sums)>;

  // Each row holds zeros from its last term up to a whole step.
  Multiplier(std::vector<const Activation*> rows, Blocking blocking);

  void plan(const Matrix<Layout>& matrix, ReadPlan& reads) const;

  // `matrix` is the next one in `reads`.
  void multiply(const Matrix<Layout>& matrix, ReadPlan& reads, const Consumer& consume);

 private:
  template <class Body>
  void for_blocks(const Matrix<Layout>& matrix, const Body& body) const;
  void multiply_block(Matrix<Layout> block, int64_t column, int64_t term, const Region& next,
                      const Consumer* consume);
  Matrix<Layout> gathered(const Matrix<Layout>& block, Extent whole, bool ragged);

  std::vector<const Activation*> rows_;
  Blocking blocking_;
  int64_t sums_pitch_, copy_bytes_ = 0;
  Scratch<Sum> sums_;
  Scratch<char> copy_;
};

// Rows of activations, spaced so that they fall into different cache sets.
template <class Activation>
class ActivationRows {
 public:
  ActivationRows(int64_t count, int64_t terms)
      : terms_(terms),
        pitch_((round_up(terms, kWholeStep) * sizeof(Activation) | kCacheLine) / sizeof(Activation)),
        values_(count * pitch_) {}

  Activation* operator[](int64_t row) const { return &values_[row * pitch_]; }
  // To be called on each row once its terms are written.
  void pad(int64_t row) const {
    std::fill((*this)[row] + terms_, (*this)[row] + round_up(terms_, kWholeStep), Activation{});
  }
  std::vector<const Activation*> pointers(int64_t begin, int64_t end) const {
    std::vector<const Activation*> rows(end - begin);
    for (int64_t row = begin; row < end; ++row) rows[row - begin] = (*this)[row];
    return rows;
  }

 private:
  static constexpr int64_t kWholeStep = 64;  // a multiple of every layout's step, and of a cache line

  int64_t terms_, pitch_;
  Scratch<Activation> values_;
};

}  // namespace apex
