#include "rows.h"

namespace apex {
namespace {

// Several rows at once, so that a transposed tensor is read a cache line at a time.
template <class Element>
void gather(const char* from, int64_t row_step, int64_t rows, Dim columns, char* to, int64_t pitch) {
  constexpr int64_t kBlock = 16;
  for (int64_t begin = 0; begin < columns.size; begin += kBlock) {
    const int64_t end = std::min(begin + kBlock, columns.size);
    for (int64_t column = end; column < end + kBlock; ++column)
      prefetch(from, column * columns.stride * sizeof(Element));
    for (int64_t row = 0; row < rows; ++row) {
      const Element* source = reinterpret_cast<const Element*>(from + row * row_step);
      Element* target = reinterpret_cast<Element*>(to + row * pitch);
      for (int64_t column = begin; column < end; ++column) target[column] = source[column * columns.stride];
    }
  }
}

template <class From, class To>
void add(const From* from, To* to, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] += from[i];
}

}  // namespace

Rows::Rows(const Tensor& tensor)
    : data(tensor.data), element_size(size_of(tensor.dtype)), columns(tensor.dim(-1)) {
  for (auto dim = tensor.dims.rbegin() + 1; dim != tensor.dims.rend(); ++dim) {
    count *= dim->size;
    if (dim->size == 1) continue;
    if (!outer.empty() && outer.back().size * outer.back().stride == dim->stride) {
      outer.back().size *= dim->size;
    } else {
      outer.push_back(*dim);
    }
  }
  if (outer.empty()) outer.push_back({1, 0});
}

void RowCursor::start_run() {
  int64_t index = run_end_, offset = 0;
  for (const Dim& dim : rows_.outer) {
    offset += index % dim.size * dim.stride;
    index /= dim.size;
  }
  at_ = rows_.data + offset * rows_.element_size;
  step_ = rows_.outer[0].stride * rows_.element_size;
  left_ = rows_.outer[0].size - run_end_ % rows_.outer[0].size;

  if (rows_.columns.stride != 1 && rows_.columns.size != 1) {
    constexpr int64_t kBatch = 32, kSlots = 2 * kBatch + kValidRows;
    // The odd line keeps rows whose size is a power of two out of each other's cache sets.
    const int64_t pitch = round_up(rows_.columns.size * rows_.element_size, 2 * kCacheLine) + kCacheLine;
    if (!gathered_.get()) gathered_ = Scratch<char>(std::min(kSlots, rows_.count) * pitch);
    const bool repeats = step_ == 0;  // as the gradient of a sum does
    if (!repeats) left_ = std::min(left_, kBatch);
    const int64_t distinct = repeats ? 1 : left_;
    if (next_slot_ + distinct > kSlots) next_slot_ = 0;
    char* slot = gathered_.get() + next_slot_ * pitch;
    const auto copy = rows_.element_size == 4   ? gather<float>
                      : rows_.element_size == 2 ? gather<uint16_t>
                                                : gather<uint8_t>;
    copy(at_, step_, distinct, rows_.columns, slot, pitch);
    next_slot_ += distinct;
    at_ = slot;
    step_ = repeats ? 0 : pitch;
  }
  run_end_ += left_;
}

void widen(const Buffer& from, int64_t offset, int64_t stride, int64_t count, float* to) {
  with_float_type(from.dtype, [&](auto type) {
    using T = decltype(type);
    const T* source = from.as<T>() + offset;
    if (stride == 1) return convert(source, to, count);
    for_vectors(count, [&](int64_t i, auto part) {
      T lanes[kLanes] = {};
      for (int lane = 0; lane < part.count; ++lane) lanes[lane] = source[(i + lane) * stride];
      store(to + i, load(lanes), part);
    });
  });
}

Floats::Floats(const Tensor& tensor, int64_t count, float fallback) : values_(tensor.as<float>()) {
  if (count == 0 || (tensor && tensor.dtype == DType::float32 && tensor.stride(0) == 1)) return;
  copy_ = Scratch<float>(count);
  values_ = copy_.get();
  if (tensor) {
    widen(tensor, 0, tensor.stride(0), count, copy_.get());
  } else {
    for (int64_t i = 0; i < count; i += kLanes) store(&copy_[i], splat(fallback));
  }
}

ColumnSums::ColumnSums(int parts, int64_t width) : width_(width), parts_(parts) {}

void ColumnSums::flush(Part& part) const {
  if (part.rows == 0) {
    part.recent = Scratch<float>(width_);
  } else {
    part.earlier.resize(width_);
    add(part.recent.get(), part.earlier.data(), width_);
  }
  std::fill_n(part.recent.get(), round_up(width_, 2 * kLanes), 0.0f);
  part.rows = 0;
}

void ColumnSums::write(const Buffer& to) {
  Part& first = parts_[0];
  float* total = first.recent.get();
  if (std::all_of(parts_.begin(), parts_.end(), [](const Part& part) { return part.earlier.empty(); })) {
    for (auto part = parts_.begin() + 1; part != parts_.end(); ++part) add(part->recent.get(), total, width_);
  } else {
    first.earlier.resize(width_);
    for (const Part& part : parts_) {
      add(part.recent.get(), first.earlier.data(), width_);
      if (&part != &first) add(part.earlier.data(), first.earlier.data(), part.earlier.size());
    }
#pragma omp simd
    for (int64_t i = 0; i < width_; ++i) total[i] = first.earlier[i];
  }
  with_float_type(to.dtype, [&](auto type) { convert(total, to.as<decltype(type)>(), width_); });
}

}  // namespace apex
