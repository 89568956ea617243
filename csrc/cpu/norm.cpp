// LayerNorm and RMSNorm, forward.
#include "norm.h"

#include <cmath>

#include "parallel.h"

namespace apex {
namespace {

struct Forward {
  const Rows& input;
  const void *weight, *bias;
  char* output;
  float *rstd, *mean;
  float eps;
  int tile_rows;
};

template <class In>
struct Tile {
  int64_t first;
  int rows;
  const In* x[kTileRows];
  float offset[kTileRows];  // -mean · rstd
  bool cancels;             // whether some row's mean dwarfs its spread
  int32_t accurate[kTileRows];
};

template <class In, bool rms>
__attribute__((noinline)) void measure(const Forward& job, Tile<In>& tile, const char* output,
                                       int64_t output_step) {
  const int64_t width = job.input.columns.size;
  const float per_element = 1.0f / width, eps = job.eps;
  auto all_accurate = Quad{} == 0;
  for_row_groups(tile.rows, [&](int row, auto group) APEX_BODY {
    constexpr int n = decltype(group)::value;
    Prefetcher<In, n> ahead(output + row * output_step, output_step, 0, width);
    const auto sums = sum_pairs<2 * n, kGroup / n>(width, [&](int64_t i, auto part, auto& sums) APEX_BODY {
      ahead.step();
      unrolled<n>([&](int k) APEX_BODY { add_moments(tile.x[row + k] + i, part, sums[n + k], sums[k]); });
    });
    const Quad mean = rms ? Quad{} : sum_group<n>(&sums[n]) * per_element;
    const Quad variance = sum_group<n>(&sums[0]) * per_element - mean * mean;
    const Quad rstd = 1 / sqrt(variance + eps), offset = -mean * rstd;
    std::memcpy(job.rstd + tile.first + row, &rstd, n * sizeof(float));
    if constexpr (!rms) {
      const auto accurate = (mean * mean <= 4 * variance) & (variance < INFINITY);
      all_accurate &= accurate;
      std::memcpy(job.mean + tile.first + row, &mean, n * sizeof(float));
      std::memcpy(tile.offset + row, &offset, n * sizeof(float));
      std::memcpy(tile.accurate + row, &accurate, n * sizeof(float));
    }
  });
  tile.cancels = !(all_accurate[0] & all_accurate[1] & all_accurate[2] & all_accurate[3]);
}

// Of `x - center`: the mean, and the mean square.
template <class In>
__attribute__((noinline)) Quad moments_around(const In* x, int64_t width, float center) {
  const auto sums = sum_vectors<2>(width, [&](int64_t i, auto part, auto& sums) APEX_BODY {
    const Vec values = keep(load(x + i, part) - center, part);
    sums[0] += values;
    sums[1] += values * values;
  });
  return sum_each(sums[0], sums[1], Vec{}, Vec{}) / float(width);
}

// E[x²] - mean² cancels when the mean dwarfs the spread. Such a row is done again, around its mean.
template <class In, class Out, class Parameter>
__attribute__((noinline)) void redo_row(const Forward& job, int64_t row, const In* x, Out* y) {
  const int64_t width = job.input.columns.size;
  const float mean = job.mean[row] += moments_around(x, width, job.mean[row])[0];
  const Quad rest = moments_around(x, width, mean);
  const float rstd = job.rstd[row] = 1 / std::sqrt(std::max(rest[1] - rest[0] * rest[0], 0.0f) + job.eps);
  const auto *weight = static_cast<const Parameter*>(job.weight),
             *bias = static_cast<const Parameter*>(job.bias);
  for_vectors(width, [&](int64_t i, auto part) APEX_BODY {
    store(y + i, (load(x + i, part) - mean - rest[0]) * rstd * load(weight + i, part) + load(bias + i, part),
          part);
  });
}

template <class In, class Out, class Parameter, bool rms>
void normalize_rows(const Forward& job, int64_t begin, int64_t end) {
  const int64_t width = job.input.columns.size;
  const auto *weight = static_cast<const Parameter*>(job.weight),
             *bias = static_cast<const Parameter*>(job.bias);
  RowCursor cursor(job.input, begin);
  Tile<In> tile;
  for (tile.first = begin; tile.first < end; tile.first += tile.rows) {
    tile.rows = std::min<int64_t>(job.tile_rows, end - tile.first);
    cursor.take(tile.rows, tile.x);
    Out* output = reinterpret_cast<Out*>(job.output) + tile.first * width;
    measure<In, rms>(job, tile, reinterpret_cast<char*>(output), width * sizeof(Out));

    for_row_groups(tile.rows, [&](int row, auto group) APEX_BODY {
      constexpr int n = decltype(group)::value;
      const In* x[n];
      float rstd[n], offset[n];
      unrolled<n>([&](int k) APEX_BODY {
        x[k] = tile.x[row + k];
        rstd[k] = job.rstd[tile.first + row + k];
        offset[k] = rms ? 0 : tile.offset[row + k];
      });
      Out* y = output + row * width;
      Prefetcher<In, n> ahead(x[0], cursor.step(), tile.rows, width);
      for_pairs(width, [&](int64_t i, auto part) APEX_BODY {
        ahead.step();
        const Pair w = load(weight + i, part), b = rms ? Pair{} : load(bias + i, part);
        store_group<n>(y + i, width, part, [&](int k) APEX_BODY {
          const Pair scaled = load(x[k] + i, part) * rstd[k];
          return rms ? scaled * w : (scaled + offset[k]) * w + b;
        });
      });
    });

    for (int row = 0; !rms && tile.cancels && row < tile.rows; ++row) {
      if (!tile.accurate[row])
        redo_row<In, Out, Parameter>(job, tile.first + row, tile.x[row], output + row * width);
    }
  }
}

void norm(const Tensor& input, const Tensor& weight, const Tensor& bias, double eps, bool rms, Buffer output,
          Buffer stats) {
  const Rows rows(input);
  const int64_t width = rows.columns.size, row_bytes = width * rows.element_size;
  // One row at a time is fastest, if it is long enough to keep the processor busy and stays in the cache
  // along with the parameters. Those then keep their 16 bits.
  const bool singly = rows.count < 2 * kGroup || (row_bytes >= 3072 && row_bytes <= (rms ? 12288 : 10240));
  const auto is_like_input = [&](const Tensor& t) { return t && t.dtype == input.dtype && t.stride(0) == 1; };
  const bool native =
      singly && output.dtype == input.dtype && is_like_input(weight) && (rms || is_like_input(bias));
  const Floats weights(weight, native ? 0 : width, 1), biases(bias, native || rms ? 0 : width, 0);

  const Forward job{rows,
                    native ? weight.data : static_cast<const void*>(weights.get()),
                    native ? bias.data : static_cast<const void*>(biases.get()),
                    output.data,
                    stats.as<float>(),
                    stats.as<float>() + rows.count,
                    float(eps),
                    singly ? 1 : rows_per_tile(row_bytes)};
  const auto kernel = with_norm_types(input.dtype, output.dtype, rms, [&](auto in, auto out, auto is_rms) {
    using In = decltype(in);
    using Out = decltype(out);
    using Native = std::conditional_t<std::is_same_v<In, Out>, In, float>;
    constexpr bool kRms = decltype(is_rms)::value;
    return native ? &normalize_rows<In, Out, Native, kRms> : &normalize_rows<In, Out, float, kRms>;
  });
  advise_huge_pages(output.data, rows.count * width * size_of(output.dtype));
  parallel_for(rows.count, width, [&](int64_t begin, int64_t end) { kernel(job, begin, end); });
}
APEX_KERNEL(norm);

}  // namespace
}  // namespace apex
