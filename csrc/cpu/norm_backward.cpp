// LayerNorm and RMSNorm, backward: all three gradients from one pass over memory.
#include <cmath>

#include "norm.h"
#include "parallel.h"
#include "rows.h"

namespace apex {
namespace {

struct Backward {
  const Rows &grad, &saved;
  const float *stats, *weight;
  const float *bias, *inverse_weight;  // to undo the affine map, if the output was saved
  char* grad_input;
  ColumnSums &grad_weight, &grad_bias;
};

template <class Out, class In, bool rms, bool saved_output>
void differentiate_rows(const Backward& job, int thread, int64_t begin, int64_t end) {
  using Saved = std::conditional_t<saved_output, Out, In>;
  const int64_t width = job.grad.columns.size;
  const float *weight = job.weight, *bias = job.bias, *inverse_weight = job.inverse_weight;
  const float per_element = 1.0 / width;
  RowCursor grads(job.grad, begin), saved(job.saved, begin);

  for_row_groups(begin, end, [&](int64_t row, auto group) APEX_BODY {
    constexpr int n = decltype(group)::value;
    const Out* dy[n];
    const Saved* x[n];
    float rstd[n], mean[n];
    unrolled<n>([&](int k) APEX_BODY {
      dy[k] = grads.next<const Out>();
      x[k] = saved.next<const Saved>();
      rstd[k] = job.stats[row + k];
      mean[k] = rms ? 0 : job.stats[job.grad.count + row + k];
    });
    const auto normalized = [&](int k, int64_t i, auto part) APEX_BODY {
      Vec values = load(x[k] + i, part);
      if constexpr (!rms) values -= saved_output ? load(bias + i, part) : splat(mean[k]);
      return values * (saved_output ? load(inverse_weight + i, part) : splat(rstd[k]));
    };

    float* dw = job.grad_weight.accumulator(thread, n);
    float* db = rms ? nullptr : job.grad_bias.accumulator(thread, n);
    const auto sums = sum_vectors<rms ? n : 2 * n>(width, [&](int64_t i, auto part, auto& sums) APEX_BODY {
      const Vec w = load(weight + i, part);
      Vec dw_sum = load(dw + i), db_sum = rms ? Vec{} : load(db + i);
      unrolled<n>([&](int k) APEX_BODY {
        const Vec g = load(dy[k] + i, part), product = keep(g * normalized(k, i, part), part);
        dw_sum += product;
        sums[k] += product * w;
        if constexpr (!rms) {
          db_sum += g;
          sums[n + k] += g * w;
        }
      });
      store(dw + i, dw_sum);
      if constexpr (!rms) store(db + i, db_sum);
    });
    const Quad along_input = sum_group<n>(&sums[0]) * per_element;
    Quad along_ones = {};
    if constexpr (!rms) along_ones = sum_group<n>(&sums[n]) * per_element;

    In* dx = reinterpret_cast<In*>(job.grad_input) + row * width;
    const int64_t grad_ahead = prefetch_distance(grads.step()), saved_ahead = prefetch_distance(saved.step());
    for_vectors(width, [&](int64_t i, auto part) APEX_BODY {
      const Vec w = load(weight + i, part);
      Vec results[n];
      unrolled<n>([&](int k) APEX_BODY {
        prefetch(dy[k] + i, grad_ahead);
        prefetch(x[k] + i, saved_ahead);
        const Vec scaled = load(dy[k] + i, part) * w - along_ones[k];
        results[k] = (scaled - normalized(k, i, part) * along_input[k]) * rstd[k];
      });
      unrolled<n>([&](int k) APEX_BODY { store(dx + k * width + i, results[k], part); });
    });
  });
}

void norm_backward(const Tensor& grad, const Tensor& saved, const Tensor& weight, const Tensor& bias,
                   Buffer stats, bool rms, bool saved_output, double smallest_divisor, Buffer grad_input,
                   Buffer grad_weight, Buffer grad_bias) {
  const Rows grad_rows(grad), saved_rows(saved);
  const int64_t count = grad_rows.count, width = grad_rows.columns.size;
  const Floats weights(weight, width, 1), biases(saved_output ? bias : Tensor{}, saved_output ? width : 0, 0);
  Scratch<float> inverses;
  if (saved_output) {
    inverses = Scratch<float>(width);
    const Vec smallest = splat(smallest_divisor);
    for_vectors(width, [&](int64_t i, auto part) {
      const Vec w = load(weights.get() + i, part);
      store(&inverses[i], 1 / (abs(w) < smallest ? smallest : w));
    });
  }

  const int threads = thread_count(count, 2 * width);
  ColumnSums weight_sums(threads, width), bias_sums(threads, width);
  const Backward job{grad_rows,      saved_rows,      stats.as<float>(), weights.get(), biases.get(),
                     inverses.get(), grad_input.data, weight_sums,       bias_sums};
  const auto kernel = with_norm_types(grad.dtype, grad_input.dtype, rms, [&](auto out, auto in, auto is_rms) {
    using Out = decltype(out);
    using In = decltype(in);
    constexpr bool kRms = decltype(is_rms)::value;
    return saved_output ? &differentiate_rows<Out, In, kRms, true>
                        : &differentiate_rows<Out, In, kRms, false>;
  });
  advise_huge_pages(grad_input.data, count * width * size_of(grad_input.dtype));
  parallel(threads, count, [&](int thread, int64_t begin, int64_t end) { kernel(job, thread, begin, end); });
  if (grad_weight) weight_sums.write(grad_weight);
  if (grad_bias) bias_sums.write(grad_bias);
}
APEX_KERNEL(norm_backward);

}  // namespace
}  // namespace apex
