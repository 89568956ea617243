// Rotary position embedding. Each variant lays out its tables so that one operator call rotates all of `t`.
#include "adapter.h"

namespace apex::ascend {
namespace {

ACLNN(Cos, const aclTensor* input, aclTensor* out);
ACLNN(Sin, const aclTensor* self, aclTensor* out);
ACLNN(RotaryPositionEmbedding, const aclTensor* x, const aclTensor* cos, const aclTensor* sin, int64_t mode,
      aclTensor* out);
ACLNN(RotaryPositionEmbeddingGrad, const aclTensor* dy, const aclTensor* cos, const aclTensor* sin,
      const aclTensor* xOptional, int64_t mode, const aclTensor* dxOut, const aclTensor* dcosOut,
      const aclTensor* dsinOut);

constexpr int64_t kRotateHalves = 0;
constexpr int64_t kRopeWidthLimit = 896, kRopeBroadcastLimit = 1000;  // both exclusive

bool fits_fused_rope(const Tensor& x, const Tensor& cos) {
  for (int64_t axis = 0; axis < 3; ++axis)
    if (cos.size(axis) == 1 && x.size(axis) >= kRopeBroadcastLimit) return false;
  return x.size(3) < kRopeWidthLimit;
}

Tensor swap_halves(const Tensor& x, bool negate_upper = false) {
  const Tensor lower = x.slice(-1, 0, x.size(-1) / 2), upper = x.slice(-1, x.size(-1) / 2);
  return at::cat({negate_upper ? -upper : upper, lower}, -1);
}

// The gradient operator steps from one position to the next by a 16-bit count of 32-byte blocks.
bool fits_fused_adjoint(const Tensor& x, const Tensor& cos) {
  const int64_t positions = cos.size(0) * cos.size(1);
  return x.nbytes() / positions / 32 <= std::numeric_limits<uint16_t>::max();
}

// `x` has four dimensions. The tables have its dtype and width, and its size on axis 0 or 1: the operator
// guesses the layout from the sizes that differ, so a longer table would give wrong values and no error.
Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin, bool adjoint) {
  const ScalarType dtype = x.scalar_type();
  const bool fused = aclnnRotaryPositionEmbedding.is_usable() && fits_fused_rope(x, cos);
  if (adjoint && !(fused && aclnnRotaryPositionEmbeddingGrad.is_usable() && fits_fused_adjoint(x, cos)))
    return rotate(x, cos, -swap_halves(sin), /*adjoint=*/false);
  if (!fused) {
    const Tensor wide = cast(x, at::kFloat);
    return cast(wide * cos + swap_halves(wide, /*negate_upper=*/true) * sin, dtype).contiguous();
  }
  const Tensor output = empty(x.sizes(), dtype, x);
  if (adjoint) {
    static std::mutex planning;  // its phase one keeps the tiling in a global
    const std::lock_guard lock(planning);
    // Without `x` it computes no gradients of the tables, but still wants tensors for them.
    aclnnRotaryPositionEmbeddingGrad(x, cos, sin, /*x=*/Tensor(), kRotateHalves, output,
                                     empty(cos.sizes(), dtype, x), empty(cos.sizes(), dtype, x));
  } else {
    aclnnRotaryPositionEmbedding(x, cos, sin, kRotateHalves, output);
  }
  return output;
}

// In the dtype of the data, as the operators demand. `table` holds angles if `sin` is undefined.
std::pair<Tensor, Tensor> cos_and_sin(const Tensor& table, const Tensor& sin, ScalarType dtype) {
  if (sin.defined()) return {cast(table, dtype), cast(sin, dtype)};
  const Tensor angles = cast(table, table.scalar_type() == dtype ? dtype : at::kFloat);
  const Tensor cosines = empty(table.sizes(), dtype, table), sines = empty(table.sizes(), dtype, table);
  aclnnCos(angles, cosines);
  aclnnSin(angles, sines);
  return {cosines, sines};
}

Tensor leading(const Tensor& tensor, int64_t axis, int64_t count) {
  return tensor.size(axis) == count ? tensor : tensor.slice(axis, 0, count);
}

// Appends the channels of `t` that lie beyond the table's width.
Tensor with_unrotated(const Tensor& rotated, const Tensor& t) {
  const int64_t width = rotated.size(-1);
  return (width == t.size(-1) ? rotated : at::cat({rotated, t.slice(-1, width)}, -1)).contiguous();
}

// Each token's row in the table, and whether it has one. The host never reads `cu_seqlens`.
std::pair<Tensor, Tensor> packed_positions(const Tensor& cu_seqlens, int64_t token_count,
                                           int64_t table_length) {
  const ScalarType dtype = token_count < 0x1p30 ? cu_seqlens.scalar_type() : at::kLong;
  const Tensor bounds = cast(cu_seqlens, dtype).contiguous(), tokens = counting(token_count, dtype, bounds);
  // Tokens before the first sequence and after the last get a start beyond them all, so a negative position.
  const Tensor beyond = filled(1, dtype == at::kInt ? 0x1p30 : 0x1p62, dtype, bounds);
  const Tensor starts = at::cat({beyond, bounds.slice(0, 0, -1), beyond});
  const Tensor sequences = at::searchsorted(bounds, tokens, /*out_int32=*/false, /*right=*/true);
  const Tensor positions = tokens - starts.index_select(0, sequences);
  const Tensor rows = positions.clamp(0, table_length - 1);
  return {rows, rows == positions};
}

Tensor packed_rope(const Tensor& t, const Tensor& table, const OptionalTensor& sin, const Tensor& cu_seqlens,
                   bool adjoint) {
  const auto [rows, known] = packed_positions(cu_seqlens, t.size(0), table.size(0));
  const auto look_up = [&rows = rows](const Tensor& values) { return plain(values).index_select(0, rows); };
  const auto [cosines, sines] = cos_and_sin(look_up(table), sin ? look_up(*sin) : Tensor(), t.scalar_type());
  const Tensor x = leading(t, -1, table.size(3));
  const Tensor rotated = rotate(x.unsqueeze(1), cosines, sines, adjoint).squeeze(1);
  return with_unrotated(at::where(known.view({-1, 1, 1}), rotated, x), t);
}

Tensor rope(const Tensor& given, const Tensor& table, const OptionalTensor& sin,
            const OptionalTensor& cu_seqlens, bool batch_major, bool adjoint) {
  if (cu_seqlens) return packed_rope(plain(given), table, sin, *cu_seqlens, adjoint);
  const auto in_memory_order = [&](const Tensor& tensor) {
    return batch_major ? tensor.transpose(0, 1) : tensor;
  };
  const auto look_up = [&](const Tensor& values) {
    return in_memory_order(leading(plain(values), 0, given.size(0)));
  };
  const auto [cosines, sines] =
      cos_and_sin(look_up(table), sin ? look_up(*sin) : Tensor(), given.scalar_type());
  const Tensor t = in_memory_order(plain(given));
  return in_memory_order(with_unrotated(rotate(leading(t, -1, table.size(3)), cosines, sines, adjoint), t));
}

// Each half of each head counts as a position of its own, so that neither half has to be copied out of `t`.
Tensor rope_2d(const Tensor& t, const Tensor& cos_h, const Tensor& sin_h, const Tensor& cos_w,
               const Tensor& sin_w, int64_t height, int64_t width, bool adjoint) {
  const int64_t heads = t.size(2), half = t.size(3) / 2;
  const auto spread = [&](const Tensor& table, int64_t count, int64_t repeated_axis) {
    const Tensor rows = cast(leading(plain(table), 1, count), t.scalar_type())[0];
    return rows.unsqueeze(repeated_axis).expand({height, width, heads, half});
  };
  const auto joined = [&](const Tensor& by_row, const Tensor& by_column) {
    return at::cat({spread(by_row, height, 1), spread(by_column, width, 0)}, -1).reshape({1, -1, 1, half});
  };
  const Tensor x = plain(t).reshape({t.size(0), -1, 1, half});
  return rotate(x, joined(cos_h, cos_w), joined(sin_h, sin_w), adjoint).view(t.sizes());
}

ADAPTER(rope);
ADAPTER(rope_2d);

}  // namespace
}  // namespace apex::ascend
