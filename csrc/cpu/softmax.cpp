// Scaled, masked softmax. Keys that causality hides are never read.
#include <cmath>
#include <optional>

#include "elementary.h"
#include "parallel.h"
#include "rows.h"

namespace apex {
namespace {

// How many keys each successive row sees.
class VisibleKeys {
 public:
  VisibleKeys(const Tensor& scores, bool causal, int64_t first_row)
      : keys_(scores.size(-1)),
        queries_(causal ? scores.size(-2) : 1),
        later_(queries_ - first_row % queries_) {}

  int64_t next() {
    if (later_ == 0) later_ = queries_;
    return std::max<int64_t>(keys_ - --later_, 0);
  }

 private:
  int64_t keys_, queries_, later_;
};

// Writes `values(i, part)` to the visible keys, and zeros to the rest.
template <class T, class Values>
APEX_INLINE void write_row(T* row, int64_t visible, int64_t keys, Values&& values) {
  int64_t i = 0;
  for (; i + kLanes <= visible; i += kLanes) store(row + i, values(i, Full{}));
  Vec rest = {};
  if (const Tail tail{static_cast<int>(visible - i)}; tail.count) rest = keep(values(i, tail), tail);
  for (; i + kLanes <= keys; i += kLanes, rest = Vec{}) store(row + i, rest);
  if (i < keys) store(row + i, rest, Tail{static_cast<int>(keys - i)});
}

struct Forward {
  const Tensor& input;
  const Rows &scores, *mask;
  char* output;
  float scale;
  bool causal;
};

template <class T, bool masked>
void softmax_rows(const Forward& job, int64_t begin, int64_t end) {
  // Each step runs over a few rows before the next begins, which hides the latency of their reductions.
  constexpr int kGroup = 4;
  const int64_t keys = job.scores.columns.size, pitch = round_up(keys, kLanes);
  const int group = keys <= 512 ? kGroup : 1;
  const float scale = job.scale;
  const Scratch<float> scratch(group * pitch);
  RowCursor scores(job.scores, begin), masks(masked ? *job.mask : job.scores, begin);
  VisibleKeys visible_keys(job.input, job.causal, begin);

  for (int64_t row = begin; row < end; row += group) {
    const int rows = std::min<int64_t>(group, end - row);
    const T* x[kGroup];
    const uint8_t* hidden[kGroup];
    int64_t visible[kGroup];
    float largest[kGroup];
    for (int k = 0; k < rows; ++k) {
      const T* from = x[k] = scores.next<const T>();
      const uint8_t* mask = hidden[k] = masked ? masks.next<const uint8_t>() : nullptr;
      float* scaled = &scratch[k * pitch];
      Vec best = splat(-INFINITY);
      for_vectors(visible[k] = visible_keys.next(), [&](int64_t i, auto part) APEX_BODY {
        Vec values = keep(load(from + i, part) * scale, part, -INFINITY);
        if constexpr (masked) values = load_bytes(mask + i, part) == 0 ? values : splat(-INFINITY);
        store(scaled + i, values);
        best = max(best, values);
      });
      largest[k] = max_lane(best);
    }

    Vec sums[kGroup] = {};
    const int64_t ahead = scores.step() * (group == 1 ? 1 : 2 * group);
    for (int k = 0; k < rows; ++k) {
      float* values = &scratch[k * pitch];
      const T* from = x[k];
      const float top = largest[k];
      sums[k] = sum_vectors<1>(round_up(visible[k], kLanes), [&](int64_t i, auto, auto& sum) APEX_BODY {
        prefetch(from + i, ahead);
        const Vec exponentials = exp2_nonpositive((load(values + i) - top) * kLog2E);
        store(values + i, exponentials);
        sum[0] += exponentials;
      })[0];
    }
    const Quad inverses = 1 / sum_each(sums[0], sums[1], sums[2], sums[3]);

    for (int k = 0; k < rows; ++k) {
      const float *exponentials = &scratch[k * pitch], inverse = inverses[k];
      T* y = reinterpret_cast<T*>(job.output) + (row + k) * keys;
      if (masked && std::isnan(inverse)) {  // no key is visible, or a score is not finite
        write_row(y, visible[k], keys, [&](int64_t i, auto part) APEX_BODY {
          return load_bytes(hidden[k] + i, part) == 0 ? splat(NAN) : Vec{};
        });
      } else {
        write_row(y, visible[k], keys,
                  [&](int64_t i, auto) APEX_BODY { return load(exponentials + i) * inverse; });
      }
    }
  }
}

void softmax(const Tensor& input, Tensor mask, double scale, bool causal, Buffer output) {
  const Rows scores(input);
  std::optional<Rows> mask_rows;
  if (mask) {
    mask.dims.insert(mask.dims.begin(), input.dims.size() - mask.dims.size(), Dim{1, 0});
    for (size_t i = 0; i < mask.dims.size(); ++i) {
      if (mask.dims[i].size == 1) mask.dims[i] = {input.dims[i].size, 0};
    }
    mask_rows.emplace(mask);
  }
  const Forward job{input, scores, mask ? &*mask_rows : nullptr, output.data, float(scale), causal};
  const auto kernel = with_float_type(input.dtype, [&](auto type) {
    return mask ? &softmax_rows<decltype(type), true> : &softmax_rows<decltype(type), false>;
  });
  advise_huge_pages(output.data, input.numel() * size_of(output.dtype));
  parallel_for(scores.count, 2 * input.size(-1),
               [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}
APEX_KERNEL(softmax);

struct Backward {
  const Tensor& grad;
  const Rows &grads, &probabilities;
  char* grad_input;
  float scale;
  bool causal;
};

template <class T>
void differentiate_rows(const Backward& job, int64_t begin, int64_t end) {
  constexpr int kGroup = 4;
  const int64_t keys = job.grads.columns.size;
  const int group = keys <= 512 ? kGroup : 1;
  const float scale = job.scale;
  RowCursor grads(job.grads, begin), probabilities(job.probabilities, begin);
  VisibleKeys visible_keys(job.grad, job.causal, begin);

  for (int64_t row = begin; row < end; row += group) {
    const int rows = std::min<int64_t>(group, end - row);
    const T *dys[kGroup], *ys[kGroup];
    int64_t visible[kGroup];
    Vec sums[kGroup] = {};
    for (int k = 0; k < rows; ++k) {
      const T *dy = dys[k] = grads.next<const T>(), *y = ys[k] = probabilities.next<const T>();
      sums[k] =
          sum_vectors<1>(visible[k] = visible_keys.next(), [&](int64_t i, auto part, auto& sum) APEX_BODY {
            const Vec p = load(y + i, part);
            sum[0] += p == 0 ? Vec{} : p * load(dy + i, part);
          })[0];
    }
    const Quad means = sum_each(sums[0], sums[1], sums[2], sums[3]);

    const int64_t rows_ahead = group == 1 ? 1 : 2 * group;
    const int64_t grad_ahead = grads.step() * rows_ahead, output_ahead = probabilities.step() * rows_ahead;
    for (int k = 0; k < rows; ++k) {
      const T *dy = dys[k], *y = ys[k];
      const float mean = means[k];
      write_row(reinterpret_cast<T*>(job.grad_input) + (row + k) * keys, visible[k], keys,
                [&](int64_t i, auto part) APEX_BODY {
                  prefetch(dy + i, grad_ahead);
                  prefetch(y + i, output_ahead);
                  const Vec p = load(y + i, part);
                  return p == 0 ? Vec{} : p * scale * (load(dy + i, part) - mean);
                });
    }
  }
}

void softmax_backward(const Tensor& grad, const Tensor& output, double scale, bool causal,
                      Buffer grad_input) {
  const Rows grads(grad), probabilities(output);
  const Backward job{grad, grads, probabilities, grad_input.data, float(scale), causal};
  const auto kernel =
      with_float_type(grad.dtype, [](auto type) { return &differentiate_rows<decltype(type)>; });
  advise_huge_pages(grad_input.data, grad.numel() * size_of(grad.dtype));
  parallel_for(grads.count, 2 * grad.size(-1), [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}
APEX_KERNEL(softmax_backward);

}  // namespace
}  // namespace apex
