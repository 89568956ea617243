// Lists of tensors as flat memory, and how their elements are dealt out to threads.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

#include "parallel.h"
#include "simd.h"

namespace apex {

// The tensors of a list share a dtype. Those at one index of several lists, a row, share a size.
struct List {
  std::vector<char*> data;
  DType dtype = DType::float32;
};
using Sizes = std::vector<int64_t>;

namespace host {
inline void read(Value* sequence, List& list) {
  read(sequence, list.data);
  Buffer first;
  if (!list.data.empty()) read(items(sequence)[0], first);
  list.dtype = first.dtype;
}
}  // namespace host

struct Chunk {
  int64_t row, begin, count;
};

// Every row, cut at places that depend on nothing but the sizes. Sums of chunks are therefore the same for
// any number of threads.
class Chunks {
 public:
  explicit Chunks(const Sizes& sizes) : rows_(sizes.size()) {
    constexpr int64_t kOverhead = 64;  // of starting a chunk, in elements
    const int64_t total = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
    // Not a whole number of pages, so that a chunk's parts do not meet in the same sets of a cache.
    const int64_t longest = std::clamp<int64_t>(total / 256, 16384, 1 << 20) / 4096 * 4096 + 256;
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t begin = 0; begin < sizes[row]; begin += longest) {
        chunks_.push_back({row, begin, std::min(longest, sizes[row] - begin)});
        work_before_.push_back(work_);
        work_ += chunks_.back().count + kOverhead;
      }
    }
  }

  // Calls `body(chunk)` on each. `cost` is an element's work, as in parallel.h.
  template <class Body>
  void for_each(int64_t cost, const Body& body) const {
    parallel_for(work_, cost, [&](int64_t begin, int64_t end) {
      for (size_t i = first_from(begin), last = first_from(end); i < last; ++i) body(chunks_[i]);
    });
  }

  // Writes the `n` by rows matrix of norms, given that `body(chunk)` returns `n` sums of squares.
  template <size_t n, class Body>
  void norms(int64_t cost, float* norms, const Body& body) const {
    std::vector<std::array<double, n>> sums(chunks_.size());
    for_each(cost, [&](const Chunk& chunk) { sums[&chunk - chunks_.data()] = body(chunk); });
    for (size_t k = 0; k < n; ++k) {
      size_t i = 0;
      for (int64_t row = 0; row < rows_; ++row) {
        double total = 0;
        for (; i < chunks_.size() && chunks_[i].row == row; ++i) total += sums[i][k];
        norms[k * rows_ + row] = std::sqrt(total);
      }
    }
  }

 private:
  size_t first_from(int64_t work) const {
    return std::lower_bound(work_before_.begin(), work_before_.end(), work) - work_before_.begin();
  }

  std::vector<Chunk> chunks_;
  std::vector<int64_t> work_before_;
  int64_t rows_, work_ = 0;
};

// A chunk of one list, read and written as floats; false if the list is empty. With `T` void, each access
// branches on the dtype, which spares a kernel of five lists its 243 forms and is hidden by the memory.
template <class T>
class Stream {
 public:
  Stream(const List& list, const Chunk& chunk) : dtype_(list.dtype) {
    if (!list.data.empty()) data_ = list.data[chunk.row] + chunk.begin * size_of(dtype_);
  }

  explicit operator bool() const { return data_ != nullptr; }

  template <class Part>
  APEX_INLINE Vec get(int64_t i, Part part) const {
    return access(i, [&](auto* at) APEX_BODY {
      // The hardware looks far enough ahead only for the lighter loops, which are all in float32.
      if constexpr (!std::is_same_v<T, float>) __builtin_prefetch(reinterpret_cast<char*>(at) + 4096);
      return load(at, part);
    });
  }
  template <class Part>
  APEX_INLINE void set(int64_t i, Vec values, Part part) const {
    access(i, [&](auto* at) APEX_BODY { store(at, values, part); });
  }

 private:
  template <class Body>
  APEX_INLINE auto access(int64_t i, Body&& body) const {
    if constexpr (std::is_void_v<T>) {
      if (dtype_ == DType::float32) return body(reinterpret_cast<float*>(data_) + i);
      if (dtype_ == DType::bfloat16) return body(reinterpret_cast<BFloat16*>(data_) + i);
      return body(reinterpret_cast<Half*>(data_) + i);
    } else {
      return body(reinterpret_cast<T*>(data_) + i);
    }
  }

  char* data_ = nullptr;
  DType dtype_;
};

}  // namespace apex
