// Rotary position embedding. The variants differ only in how a token finds its row of the tables.
#include "rope.h"

#include <functional>

#include "elementary.h"
#include "parallel.h"
#include "rows.h"

namespace apex {
namespace {

// Fills in the factors that `rotate` takes. Works in place too.
template <class T>
void arrange(const void* cosines, const void* sines, int64_t half, bool adjoint, float* own, float* partner) {
  const T *cos = static_cast<const T*>(cosines), *sin = static_cast<const T*>(sines);
  for_vectors(half, [&](int64_t i, auto part) APEX_BODY {
    const Vec cos_first = load(cos + i, part), cos_second = load(cos + half + i, part);
    const Vec first = load(sin + i, part), second = load(sin + half + i, part);
    store(own + i, cos_first, part);
    store(own + half + i, cos_second, part);
    store(partner + i, adjoint ? second : -first, part);
    store(partner + half + i, adjoint ? -first : second, part);
  });
}

// Cosines and sines, or angles alone, with positions along dimension `along`.
class Table {
 public:
  Table(const Tensor& cos_or_angles, const Tensor& sin, int along, bool adjoint)
      : first_(cos_or_angles), sin_(sin), along_(along), width_(first_.size(-1)), adjoint_(adjoint) {
    if (sin && sin.dtype == first_.dtype && sin.stride(-1) == 1 && first_.stride(-1) == 1) {
      arrange_directly_ = with_float_type(sin.dtype, [](auto type) { return &arrange<decltype(type)>; });
    }
  }

  void look_up(int64_t position, float* own, float* partner) const {
    const int64_t half = width_ / 2;
    if (arrange_directly_) {
      return arrange_directly_(row(first_, position), row(sin_, position), half, adjoint_, own, partner);
    }
    widen(first_, position * first_.stride(along_), first_.stride(-1), width_, own);
    if (sin_) {
      widen(sin_, position * sin_.stride(along_), sin_.stride(-1), width_, partner);
    } else {
      // Callers mostly repeat one half of the angles in the other.
      const bool repeats = std::memcmp(own, own + half, half * sizeof(float)) == 0;
      for_vectors(repeats ? half : width_, [&](int64_t i, auto part) {
        const SinCos values = sin_cos(load(own + i, part));
        for (int64_t at = i; at < width_; at += repeats ? half : width_) {
          store(own + at, values.cos, part);
          store(partner + at, values.sin, part);
        }
      });
    }
    arrange<float>(own, partner, half, adjoint_, own, partner);
  }

 private:
  const char* row(const Tensor& table, int64_t position) const {
    return table.data + position * table.stride(along_) * size_of(table.dtype);
  }

  const Tensor &first_, &sin_;
  int along_;
  int64_t width_;
  bool adjoint_;
  decltype(&arrange<float>) arrange_directly_ = nullptr;
};

struct Rotation {
  const Rows &input, &output;
  int64_t rows_per_token;
  int sections;  // of `width` channels each, turned separately; later channels are copied
  int64_t width;
  // Fills in the factors of all sections, or returns false for a token that is only copied.
  std::function<bool(int64_t token, float* own, float* partner)> look_up;
};

template <class T>
void rotate_rows(const Rotation& job, int64_t begin, int64_t end) {
  const int64_t channels = job.input.columns.size, width = job.width, all_sections = job.sections * width;
  const Scratch<float> own_scratch(all_sections), partner_scratch(all_sections);
  float *own = own_scratch.get(), *partner = partner_scratch.get();
  RowCursor input(job.input, begin), output(job.output, begin);
  const int64_t tile_rows = std::clamp<int64_t>(2048 / (channels * sizeof(T)), 1, RowCursor::kValidRows);

  for (int64_t row = begin, token = begin / job.rows_per_token; row < end; ++token) {
    const int64_t turned = job.look_up(token, own, partner) ? all_sections : 0;
    for (const int64_t token_end = std::min(end, (token + 1) * job.rows_per_token); row < token_end;) {
      const int64_t count = std::min({tile_rows, token_end - row, input.run(), output.run()});
      const Heads heads{count, input.step() / int64_t{sizeof(T)}, output.step() / int64_t{sizeof(T)}};
      const T* from = input.next<const T>(count);
      T* to = output.next<T>(count);
      for (int64_t at = 0; at < turned; at += width) {
        rotate(from + at, own + at, partner + at, width / 2, to + at, heads);
      }
      for (int64_t head = 0; turned < channels && head < count; ++head) {
        std::memcpy(to + head * heads.to_step + turned, from + head * heads.from_step + turned,
                    (channels - turned) * sizeof(T));
      }
      row += count;
    }
  }
}

void run(DType dtype, const Rotation& job) {
  const auto kernel = with_float_type(dtype, [](auto type) { return &rotate_rows<decltype(type)>; });
  const int64_t count = job.input.count, channels = job.input.columns.size;
  advise_huge_pages(job.output.data, count * channels * size_of(dtype));
  parallel_for(count, channels, [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}

void rope(const Tensor& t, const Tensor& cos_or_angles, const Tensor& sin, const std::vector<int64_t>& starts,
          bool adjoint, const Tensor& output) {
  const Rows from(t), to(output);
  const Table table{cos_or_angles, sin, 0, adjoint};
  const auto look_up = [&](int64_t token, float* own, float* partner) {
    int64_t position = token;
    if (!starts.empty()) {  // packed sequences, and where the last one ends
      const auto after = std::upper_bound(starts.begin(), starts.end(), token);
      if (after == starts.begin() || after == starts.end()) return false;
      position -= after[-1];
    }
    if (position < 0 || position >= cos_or_angles.size(0)) return false;
    table.look_up(position, own, partner);
    return true;
  };
  run(t.dtype, {from, to, from.count / t.size(0), 1, cos_or_angles.size(-1), std::ref(look_up)});
}
APEX_KERNEL(rope);

void rope_2d(const Tensor& t, const Tensor& cos_h, const Tensor& sin_h, const Tensor& cos_w,
             const Tensor& sin_w, int64_t image_width, bool adjoint, const Tensor& output) {
  const Rows from(t), to(output);
  const Table by_row{cos_h, sin_h, 1, adjoint}, by_column{cos_w, sin_w, 1, adjoint};
  const int64_t half = t.size(-1) / 2;
  const auto look_up = [&](int64_t token, float* own, float* partner) {
    const int64_t pixel = token % t.size(1);
    by_row.look_up(pixel / image_width, own, partner);
    by_column.look_up(pixel % image_width, own + half, partner + half);
    return true;
  };
  run(t.dtype, {from, to, t.size(2), 2, half, std::ref(look_up)});
}
APEX_KERNEL(rope_2d);

}  // namespace
}  // namespace apex
