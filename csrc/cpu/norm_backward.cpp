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

template <class Out, class Saved>
struct Tile {
  int64_t first;
  int rows;
  const Out* dy[kTileRows];
  const Saved* x[kTileRows];
  float slope[kTileRows], intercept[kTileRows];  // dx = dy · weight · rstd + x · slope + intercept
};

// The saved input as it is, or the saved output with its affine map undone.
template <bool rms, bool saved_output, class Part>
APEX_INLINE auto saved_reader(const Backward& job, int64_t i, Part part) {
  const Pair bias = saved_output && !rms ? load(job.bias + i, part) : Pair{};
  const Pair inverse_weight = saved_output ? load(job.inverse_weight + i, part) : Pair{};
  return [=](const auto* row) APEX_BODY {
    const Pair values = load(row + i, part);
    return !saved_output ? values : rms ? values * inverse_weight : (values - bias) * inverse_weight;
  };
}

template <class Out, class Saved, bool rms, bool saved_output>
__attribute__((noinline)) void reduce(const Backward job, int thread, Tile<Out, Saved>& tile,
                                      const char* output, int64_t output_step) {
  const int64_t width = job.grad.columns.size;
  const float per_element = 1.0f / width;
  float* dw = job.grad_weight.accumulator(thread, tile.rows);
  float* db = rms ? nullptr : job.grad_bias.accumulator(thread, tile.rows);

  for_row_groups(tile.rows, [&](int row, auto group) APEX_BODY {
    constexpr int n = decltype(group)::value;
    const Out* dy[n];
    const Saved* x[n];
    unrolled<n>([&](int k) APEX_BODY { dy[k] = tile.dy[row + k], x[k] = tile.x[row + k]; });
    Quad rstd = {}, mean = {};
    std::memcpy(&rstd, job.stats + tile.first + row, n * sizeof(float));
    if (!rms && !saved_output)
      std::memcpy(&mean, job.stats + job.grad.count + tile.first + row, n * sizeof(float));
    const Quad offset = -mean * rstd;

    Prefetcher<Saved, n> ahead(output + row * output_step, output_step, 0, width);
    const auto sums = sum_pairs<2 * n, 1>(width, [&](int64_t i, auto part, auto& sums) APEX_BODY {
      ahead.step();
      const auto read = saved_reader<rms, saved_output>(job, i, part);
      const Pair w = load(job.weight + i, part);
      Pair dw_sum = load(dw + i, FullPair{}), db_sum = rms ? Pair{} : load(db + i, FullPair{});
      unrolled<n>([&](int k) APEX_BODY {
        const Pair g = load(dy[k] + i, part), values = read(x[k]);
        const Pair product = g * (saved_output ? values
                                  : rms        ? values * rstd[k]
                                               : values * rstd[k] + offset[k]);
        dw_sum = dw_sum + product;
        db_sum = db_sum + g;
        sums[k] = sums[k] + product.low * w.low + product.high * w.high;
        sums[n + k] = sums[n + k] + g.low * w.low + g.high * w.high;
      });
      store(dw + i, dw_sum, FullPair{});
      if constexpr (!rms) store(db + i, db_sum, FullPair{});
    });

    const Quad factor = rstd * -per_element;
    const Quad slope = sum_group<n>(&sums[0]) * (saved_output ? factor : factor * rstd);
    std::memcpy(tile.slope + row, &slope, n * sizeof(float));
    if constexpr (!rms) {
      const Quad intercept = sum_group<n>(&sums[n]) * factor - mean * slope;
      std::memcpy(tile.intercept + row, &intercept, n * sizeof(float));
    }
  });
}

template <class Out, class In, bool rms, bool saved_output>
void differentiate_rows(const Backward job, int thread, int64_t begin, int64_t end) {
  using Saved = std::conditional_t<saved_output, Out, In>;
  const int64_t width = job.grad.columns.size;
  const int tile_rows = rows_per_tile(width * sizeof(In));
  RowCursor grads(job.grad, begin), saved(job.saved, begin);
  Tile<Out, Saved> tile;
  for (tile.first = begin; tile.first < end; tile.first += tile.rows) {
    tile.rows = std::min<int64_t>(tile_rows, end - tile.first);
    grads.take(tile.rows, tile.dy);
    saved.take(tile.rows, tile.x);
    In* output = reinterpret_cast<In*>(job.grad_input) + tile.first * width;
    reduce<Out, Saved, rms, saved_output>(job, thread, tile, reinterpret_cast<char*>(output),
                                          width * sizeof(In));

    for_row_groups(tile.rows, [&](int row, auto group) APEX_BODY {
      constexpr int n = decltype(group)::value;
      const Out* dy[n];
      const Saved* x[n];
      float rstd[n], slope[n], intercept[n];
      unrolled<n>([&](int k) APEX_BODY {
        dy[k] = tile.dy[row + k], x[k] = tile.x[row + k];
        rstd[k] = job.stats[tile.first + row + k], slope[k] = tile.slope[row + k];
        intercept[k] = rms ? 0 : tile.intercept[row + k];
      });
      In* dx = output + row * width;
      Prefetcher<Out, n> grads_ahead(dy[0], grads.step(), tile.rows, width);
      Prefetcher<Saved, n> saved_ahead(x[0], saved.step(), tile.rows, width);
      for_pairs(width, [&](int64_t i, auto part) APEX_BODY {
        grads_ahead.step();
        saved_ahead.step();
        const auto read = saved_reader<rms, saved_output>(job, i, part);
        const Pair w = load(job.weight + i, part);
        store_group<n>(dx + i, width, part, [&](int k) APEX_BODY {
          const Pair correction = rms ? read(x[k]) * slope[k] : read(x[k]) * slope[k] + intercept[k];
          return load(dy[k] + i, part) * w * rstd[k] + correction;
        });
      });
    });
  }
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

  // A thread's sums cost as much as a few rows.
  const int threads = thread_count(std::max<int64_t>(count / (2 * kGroup), 1), 4 * kGroup * width);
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

// The least `|weight| - |bias| · share`, or minus infinity if one is NaN.
double smallest_margin(const Tensor& weight, const Tensor& bias, double share) {
  const int64_t width = (weight ? weight : bias).size(0);
  const Floats weights(weight, width, 1), biases(bias, width, 0);
  Vec negated = splat(-INFINITY);
  for_vectors(width, [&](int64_t i, auto part) {
    const Vec excess = abs(load(biases.get() + i, part)) * float(share) - abs(load(weights.get() + i, part));
    negated = max(negated, keep(excess == excess ? excess : splat(INFINITY), part, -INFINITY));
  });
  return -max_lane(negated);
}
APEX_KERNEL(smallest_margin);

}  // namespace
}  // namespace apex
