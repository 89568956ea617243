// One projection of MLA preprocess: an RMSNorm, a quantisation, a matrix product, and the way back to floats.
#pragma once

#include <cmath>

#include "matmul.h"

namespace apex::mla {

// Up to here, the time goes into reading the weights rather than multiplying them.
constexpr int64_t kFewTokens = 24;

enum class QuantMode { per_tensor_asymmetric, per_token_symmetric, per_token_asymmetric, none };

template <class T>
APEX_INLINE Vec rounded_to(Vec values) {
  T lanes[kLanes];
  store(lanes, values);
  return load(lanes);
}

template <class T>
float scalar(const Buffer& buffer, int64_t index = 0) {
  return load(buffer.as<T>() + index, Tail{1})[0];
}

// ATB's conversion to int8, which rounds to float16 first. NaN gives 0.
APEX_INLINE IntVec to_int8(Vec values) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  values = rounded_to<Half>(values);
  values = values == values ? -max(-max(values, splat(-128)), splat(-127)) : Vec{};
  return IntVec(values + kRounder) - IntVec(splat(kRounder));
}

template <class Integer>
APEX_INLINE void store_integers(Integer* to, IntVec values) {
  const auto narrow =
      __builtin_convertvector(__builtin_convertvector(values, Vector<int16_t>), Vector<Integer>);
  std::memcpy(to, &narrow, sizeof narrow);
}

// Calls `body(i, part, x * gamma / rms(x))` for each vector of a row.
template <class T, class Body>
APEX_INLINE void rms_norm(const T* x, const T* gamma, int64_t width, float epsilon, Body&& body) {
  const auto squares = sum_vectors<1>(width, [&](int64_t i, auto part, auto& sums) APEX_BODY {
    const Vec values = load(x + i, part);
    sums[0] += values * values;
  });
  const float rstd = 1 / std::sqrt(sum_lanes(squares[0]) / width + epsilon);
  for_vectors(width, [&](int64_t i, auto part)
                         APEX_BODY { body(i, part, load(x + i, part) * rstd * load(gamma + i, part)); });
}

// Of a batch of tokens of type T, with weights of type W: int8_t, or T itself.
template <class T, class W>
class Projection {
 public:
  using Layout = StripLayout<W>;
  static constexpr bool kQuantised = std::is_same_v<W, int8_t>;

  // `tensors` are in the order of the Python side's Projection.
  Projection(const std::vector<Buffer>& tensors, Extent size, QuantMode mode, float epsilon, int64_t tokens)
      : gamma_(tensors.at(0)),
        beta_(tensors.at(1)),
        descale_(tensors.at(3)),
        scale_(tensors.at(4)),
        offset_(tensors.at(5)),
        bias_(tensors.at(6)),
        matrix_{
            tensors[2].data, {size.columns, round_up(size.terms, Layout::kDepth)}, {32, 32 * size.columns}},
        width_(size.terms),
        mode_(mode),
        epsilon_(epsilon),
        rows_(tokens + 1, width_),
        ones_(tokens),
        tokens_(tokens) {
    if constexpr (kQuantised) {
      if (!needs_weight_sums()) return;
      std::fill_n(rows_[ones_], width_, 1);
      rows_.pad(ones_);
    }
  }

  // Normalises and quantises one token. `normed` is scratch space for a row.
  void prepare(int64_t token, const T* x, float* normed) {
    Vec lowest = {}, highest = {}, poison = {};
    rms_norm(x, gamma_.as<T>(), width_, epsilon_, [&](int64_t i, auto part, Vec y) APEX_BODY {
      y = keep(y + load(beta_.as<T>() + i, part), part);
      if constexpr (kQuantised) {
        store(normed + i, y);
        lowest = max(lowest, -y), highest = max(highest, y), poison = y == y ? poison : y;
      } else {
        store(rows_[token] + i, rounded_to<T>(y));
      }
    });
    if constexpr (kQuantised)
      quantise(token, normed, -max_lane(lowest), max_lane(highest), sum_lanes(poison));
    rows_.pad(token);
  }

  // One thread's products, for a range of the batch's prepared tokens.
  class Worker {
   public:
    Worker(const Projection& projection, int64_t begin, int64_t end)
        : projection_(projection),
          begin_(begin),
          blocking_(blocking(end - begin, projection.matrix_.size.columns)),
          multiplier_(projection.rows(begin, end), blocking_),
          weight_sums_(blocking_.block.columns) {}

    int64_t band() const { return blocking_.band; }

    void plan(int64_t column, int64_t columns, ReadPlan& reads) const {
      multiplier_.plan(part(column, columns), reads);
    }

    // Writes a multiple of 16 columns of the result, a row every `pitch` elements.
    void project(int64_t column, int64_t columns, ReadPlan& reads, T* to, int64_t pitch) {
      [[maybe_unused]] const int64_t extra_rows = projection_.needs_weight_sums();
      const auto consume = [&](int64_t row, int64_t first, int64_t count, const typename Layout::Sum* sums) {
        if constexpr (kQuantised) {
          if (row < extra_rows) {
            for (int64_t i = 0; i < count; ++i)
              weight_sums_[i] = sums[i] - W8::kWeightOffset * projection_.width_;
            return;
          }
          row -= extra_rows;
          projection_.dequantise(begin_ + row, column + first, count, sums, weight_sums_.data(),
                                 to + row * pitch + first);
        } else {
          convert(sums, to + row * pitch + first, count);
        }
      };
      multiplier_.multiply(part(column, columns), reads, std::ref(consume));
    }

   private:
    // The fewer the tokens, the fewer strips at a time and the longer their runs, which memory serves
    // fastest. Many strips at once can fall into the same cache sets, so a deep block is copied.
    static Blocking blocking(int64_t tokens, int64_t columns) {
      constexpr int64_t kStrip = Layout::kDepth, kBeyondCacheColumns = 8192;
      if (tokens <= 2 && columns > kBeyondCacheColumns) return {{1536, 2 * kStrip}, 3072, false};
      if (tokens <= kFewTokens) return {{64, 12 * kStrip}, 3072, false};
      if (tokens <= 96) return {{192, 16 * kStrip}, 768, false};
      return {{192, 48 * kStrip}, 192, true};
    }
    Matrix<Layout> part(int64_t column, int64_t columns) const {
      return projection_.matrix_.part(column, 0, {columns, projection_.matrix_.size.terms});
    }

    const Projection& projection_;
    int64_t begin_;
    Blocking blocking_;
    Multiplier<Layout> multiplier_;
    std::vector<uint32_t> weight_sums_;
  };

 private:
  using W8 = Dot<int8_t>;

  struct Token {
    float scale;
    uint32_t offset;  // to be taken out of the product, times the sum of a column's weights
    uint32_t excess;  // what the weights' own offset adds to each sum
  };

  // They come out of the same product, from a leading row of ones.
  bool needs_weight_sums() const { return mode_ == QuantMode::per_token_asymmetric; }

  auto rows(int64_t begin, int64_t end) const {
    auto rows = rows_.pointers(begin, end);
    if (needs_weight_sums()) rows.insert(rows.begin(), rows_[ones_]);
    return rows;
  }

  // `poison` is NaN if the row holds one, and otherwise 0.
  void quantise(int64_t token, const float* y, float lowest, float highest, float poison) {
    float step = std::max(-lowest, highest) / 127, offset = 0;
    if (mode_ == QuantMode::per_tensor_asymmetric) {
      step = scalar<T>(scale_), offset = *offset_.as<int8_t>();
    } else if (mode_ == QuantMode::per_token_asymmetric) {
      step = (highest - lowest) / 255;
      offset = std::nearbyint(-128 - lowest * (1 / step));
      offset = std::isnan(offset) ? 0 : std::clamp(offset, -128.0f, 127.0f);
    }
    const float per_step = 1 / step;
    auto* to = rows_[token];
    IntVec sums = {};
    for_vectors(width_, [&](int64_t i, auto part) APEX_BODY {
      const IntVec codes = to_int8(keep(load(y + i) * per_step + offset, part));
      store_integers(to + i, codes);
      sums += codes;
    });
    uint32_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    const bool per_token = mode_ != QuantMode::per_tensor_asymmetric;
    tokens_[token] = {(per_token ? step : 1) + poison, uint32_t(per_token ? int(offset) : 0),
                      sum * W8::kWeightOffset};
  }

  void dequantise(int64_t token, int64_t column, int64_t count, const uint32_t* sums,
                  const uint32_t* weight_sums, T* to) const {
    const Token row = tokens_[token];
    const uint32_t* bias = bias_.as<uint32_t>();
    const Buffer descales = descale_;
    for (int64_t i = 0; i < count; i += kLanes) {
      Bits product = load_raw<Bits>(sums + i) - row.excess;
      if (row.offset) product -= row.offset * load_raw<Bits>(weight_sums + i);
      if (bias) product += load_raw<Bits>(bias + column + i);
      Vec descale;
      if (descales.dtype == DType::int64) {
        const auto wide = load_raw<Vector<uint64_t>>(descales.as<uint64_t>() + column + i);
        descale = Vec(__builtin_convertvector(wide, Bits));
      } else {
        descale = load(descales.as<float>() + column + i);
      }
      store(to + i, __builtin_convertvector(IntVec(product), Vec) * descale * row.scale);
    }
  }

  Buffer gamma_, beta_, descale_, scale_, offset_, bias_;
  Matrix<Layout> matrix_;
  int64_t width_;
  QuantMode mode_;
  float epsilon_;
  ActivationRows<typename Layout::Activation> rows_;
  int64_t ones_;  // the row after the tokens'
  std::vector<Token> tokens_;
};

}  // namespace apex::mla
