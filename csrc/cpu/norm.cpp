// LayerNorm and RMSNorm, forward: one pass over memory, and a second over the cached rows.
#include "norm.h"

#include <cmath>

#include "parallel.h"
#include "rows.h"

namespace apex {
namespace {

struct Forward {
  const Rows& input;
  const float *weight, *bias;
  char* output;
  float* stats;
  float eps;
};

struct Moments {
  float mean, variance;
};

// Of `row - center`.
template <class T>
__attribute__((noinline)) Moments shifted_moments(const T* row, int64_t width, float center) {
  const auto sums = sum_vectors<2>(width, [&](int64_t i, auto part, auto& sums) APEX_BODY {
    const Vec x = keep(load(row + i, part) - center, part);
    sums[0] += x;
    sums[1] += x * x;
  });
  const Quad means = sum_each(sums[0], sums[1], Vec{}, Vec{}) / float(width);
  return {means[0], means[1] - means[0] * means[0]};
}

template <class In, class Out, bool rms>
void normalize_rows(const Forward& job, int64_t begin, int64_t end) {
  const int64_t width = job.input.columns.size;
  const float *weight = job.weight, *bias = job.bias;
  const float per_element = 1.0 / width;
  RowCursor cursor(job.input, begin);

  for_row_groups(begin, end, [&](int64_t row, auto group) APEX_BODY {
    constexpr int n = decltype(group)::value;
    const In* x[n];
    unrolled<n>([&](int k) APEX_BODY { x[k] = cursor.next<const In>(); });
    const auto sums = sum_vectors<rms ? n : 2 * n>(width, [&](int64_t i, auto part, auto& sums) APEX_BODY {
      unrolled<n>([&](int k) APEX_BODY {
        const Vec values = load(x[k] + i, part);
        sums[k] += values * values;
        if constexpr (!rms) sums[n + k] += values;
      });
    });

    Quad variance = sum_group<n>(&sums[0]) * per_element, mean = {}, mean_error = {};
    if constexpr (!rms) {
      mean = sum_group<n>(&sums[n]) * per_element;
      variance -= mean * mean;
      // E[x²] - mean² cancels when the mean dwarfs the spread. Such a row is measured again around its mean.
      const auto accurate = (mean * mean <= 4 * variance) & (variance < INFINITY);
      if (__builtin_expect(!(accurate[0] & accurate[1] & accurate[2] & accurate[3]), false)) {
        for (int k = 0; k < n; ++k) {
          if (accurate[k]) continue;
          mean[k] += shifted_moments(x[k], width, mean[k]).mean;
          const Moments rest = shifted_moments(x[k], width, mean[k]);
          mean_error[k] = rest.mean;
          variance[k] = std::max(rest.variance, 0.0f);
        }
      }
    }
    const Quad rstd = 1 / sqrt(variance + job.eps), offset = -mean_error * rstd;
    std::memcpy(job.stats + row, &rstd, n * sizeof(float));
    if constexpr (!rms) std::memcpy(job.stats + job.input.count + row, &mean, n * sizeof(float));

    Out* y = reinterpret_cast<Out*>(job.output) + row * width;
    const int64_t ahead = prefetch_distance(cursor.step());
    for_vectors(width, [&](int64_t i, auto part) APEX_BODY {
      const Vec w = load(weight + i, part), b = rms ? Vec{} : load(bias + i, part);
      Vec results[n];
      unrolled<n>([&](int k) APEX_BODY {
        prefetch(x[k] + i, ahead);
        const Vec values = load(x[k] + i, part);
        results[k] = rms ? values * rstd[k] * w : ((values - mean[k]) * rstd[k] + offset[k]) * w + b;
      });
      unrolled<n>([&](int k) APEX_BODY { store(y + k * width + i, results[k], part); });
    });
  });
}

void norm(const Tensor& input, const Tensor& weight, const Tensor& bias, double eps, bool rms, Buffer output,
          Buffer stats) {
  const Rows rows(input);
  const int64_t width = rows.columns.size;
  const Floats weights(weight, width, 1), biases(bias, rms ? 0 : width, 0);
  const Forward job{rows, weights.get(), biases.get(), output.data, stats.as<float>(), float(eps)};
  const auto kernel = with_norm_types(input.dtype, output.dtype, rms, [](auto in, auto out, auto is_rms) {
    return &normalize_rows<decltype(in), decltype(out), decltype(is_rms)::value>;
  });
  advise_huge_pages(output.data, rows.count * width * size_of(output.dtype));
  parallel_for(rows.count, width, [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}
APEX_KERNEL(norm);

}  // namespace
}  // namespace apex
