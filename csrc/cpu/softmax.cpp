// Scaled, masked softmax. Keys that causality hides are never read.
#include <cmath>
#include <optional>

#include "elementary.h"
#include "pairs.h"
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
  for (; i + kPairLanes <= visible; i += kPairLanes) store(row + i, values(i, FullPair{}), FullPair{});
  Pair rest = {};
  if (const TailPair tail(visible - i); i < visible) rest = keep(values(i, tail), tail);
  for (; i + kPairLanes <= keys; i += kPairLanes, rest = Pair{}) store(row + i, rest, FullPair{});
  if (i < keys) store(row + i, rest, TailPair(keys - i));
}

template <class Part>
APEX_INLINE Pair masked_fill(Pair values, const uint8_t* mask, Part part, float fill) {
  return {load_bytes(mask, part.low) == 0 ? values.low : splat(fill),
          load_bytes(mask + kLanes, part.high) == 0 ? values.high : splat(fill)};
}

// `probabilities * values`, except that a probability of 0 passes on nothing, not even a NaN.
APEX_INLINE Pair weigh(Pair probabilities, Pair values) {
  const Pair product = probabilities * values;
  return {probabilities.low == 0 ? Vec{} : product.low, probabilities.high == 0 ? Vec{} : product.high};
}

template <class T>
APEX_INLINE void prefetch_pair(const T* at, int64_t bytes_ahead) {
  for (size_t line = 0; line < kPairLanes * sizeof(T); line += kCacheLine) prefetch(at, bytes_ahead + line);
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
  const int64_t keys = job.scores.columns.size, pitch = round_up(keys, kPairLanes);
  const int group = keys <= 512 ? kGroup : 1;
  const float scale = job.scale;
  T* const output = reinterpret_cast<T*>(job.output);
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
      for_pairs(visible[k] = visible_keys.next(), [&](int64_t i, auto part) APEX_BODY {
        Pair values = keep(load(from + i, part) * scale, part, -INFINITY);
        if constexpr (masked) values = masked_fill(values, mask + i, part, -INFINITY);
        store(scaled + i, values, FullPair{});
        best = max(best, max(values.low, values.high));
      });
      largest[k] = max_lane(best);
    }

    Vec sums[kGroup] = {};
    const int64_t ahead = scores.step() * (group == 1 ? 1 : 2 * group);
    for (int k = 0; k < rows; ++k) {
      float* values = &scratch[k * pitch];
      const T* from = x[k];
      const T* y = output + (row + k) * keys;
      const float top = largest[k];
      sums[k] = sum_vectors<1>(round_up(visible[k], kLanes), [&](int64_t i, auto, auto& sum) APEX_BODY {
        prefetch(from + i, ahead);
        prefetch(y + i, 0);
        const Vec exponentials = exp2_nonpositive((load(values + i) - top) * kLog2E);
        store(values + i, exponentials);
        sum[0] += exponentials;
      })[0];
    }
    const Quad inverses = 1 / sum_each(sums[0], sums[1], sums[2], sums[3]);

    for (int k = 0; k < rows; ++k) {
      const float *exponentials = &scratch[k * pitch], inverse = inverses[k];
      T* y = output + (row + k) * keys;
      if (masked && std::isnan(inverse)) {  // no key is visible, or a score is not finite
        write_row(y, visible[k], keys, [&](int64_t i, auto part) APEX_BODY {
          return masked_fill(Pair{} + NAN, hidden[k] + i, part, 0);
        });
      } else {
        write_row(y, visible[k], keys,
                  [&](int64_t i, auto) APEX_BODY { return load(exponentials + i, FullPair{}) * inverse; });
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
  T* const grad_input = reinterpret_cast<T*>(job.grad_input);
  RowCursor grads(job.grads, begin), probabilities(job.probabilities, begin);
  VisibleKeys visible_keys(job.grad, job.causal, begin);

  for (int64_t row = begin; row < end; row += group) {
    const int rows = std::min<int64_t>(group, end - row);
    const T *dys[kGroup], *ys[kGroup];
    int64_t visible[kGroup];
    Vec sums[kGroup] = {};
    for (int k = 0; k < rows; ++k) {
      const T *dy = dys[k] = grads.next<const T>(), *y = ys[k] = probabilities.next<const T>();
      const T* dx = grad_input + (row + k) * keys;
      visible[k] = visible_keys.next();
      sums[k] = sum_pairs<1, 1>(visible[k], [&](int64_t i, auto part, auto& sum) APEX_BODY {
        prefetch_pair(dx + i, 0);
        const Pair terms = weigh(load(y + i, part), load(dy + i, part));
        sum[0] += terms.low + terms.high;
      })[0];
    }
    const Quad means = sum_each(sums[0], sums[1], sums[2], sums[3]);

    const int64_t rows_ahead = group == 1 ? 1 : 2 * group;
    const int64_t grad_ahead = grads.step() * rows_ahead, output_ahead = probabilities.step() * rows_ahead;
    for (int k = 0; k < rows; ++k) {
      const T *dy = dys[k], *y = ys[k];
      const float mean = means[k];
      write_row(grad_input + (row + k) * keys, visible[k], keys, [&](int64_t i, auto part) APEX_BODY {
        prefetch_pair(dy + i, grad_ahead);
        prefetch_pair(y + i, output_ahead);
        return weigh(load(y + i, part), (load(dy + i, part) - mean) * scale);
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
