// Scaled, masked softmax.
//
// aclnnScaledMaskedSoftmax gives hidden keys the score -10000, so they win against scores lower than that
// and share a row that is hidden in full. So keys are hidden before it runs, and its own mask hides none.
#include <cmath>

#include "adapter.h"

namespace apex::ascend {
namespace {

ACLNN(ScaledMaskedSoftmax, const aclTensor* x, const aclTensor* mask, double scale, bool fixedTriuMask,
      aclTensor* y);
ACLNN(ScaledMaskedSoftmaxBackward, const aclTensor* gradOutput, const aclTensor* y, const aclTensor* mask,
      double scale, bool fixTriuMask, aclTensor* out);

constexpr int64_t kFusedSoftmaxMaxKeys = 4096;

// The fused operators want four dimensions.
View as_matrices(const Tensor& scores) {
  const int64_t queries = scores.size(-2), keys = scores.size(-1);
  return reshaped(scores, {1, scores.numel() / (queries * keys), queries, keys});
}

// A tensor that broadcasts to `sizes`, with no more dimensions than aclnn takes.
Tensor within_max_rank(const Tensor& tensor, IntArrayRef sizes) {
  if (std::ssize(sizes) <= kMaxRank) return plain(tensor);
  return plain(tensor).expand(sizes).flatten(0, -3);
}

// Undefined if none is.
Tensor hidden_keys(const Tensor& input, const OptionalTensor& mask, bool causal) {
  const int64_t queries = input.size(-2), keys = input.size(-1);
  const Tensor given = mask ? within_max_rank(*mask, input.sizes()) : Tensor();
  if (!causal || queries == 1) return !mask || given.scalar_type() == at::kBool ? given : given != 0;
  const Tensor future = constant({"future keys", at::kBool, {queries, keys}}, input, [&] {
    return empty({queries, keys}, at::kBool, input).fill_(true).triu(keys - queries + 1);
  });
  return mask ? given.logical_or(future) : future;
}

// The fused operator scales float16 in float16.
bool scales_exactly(ScalarType dtype, float scale) {
  int exponent;
  return dtype != at::kHalf || (std::frexp(scale, &exponent) == 0.5f && -14 < exponent && exponent <= 1);
}

Tensor softmax(const Tensor& input, const OptionalTensor& mask, double scale, bool causal) {
  const int64_t queries = input.size(-2), keys = input.size(-1);
  const Tensor hidden = hidden_keys(input, mask, causal);
  // Only a positive, finite scale leaves a hidden key's -infinity as it is.
  const bool fused = scale != 1 && scale > 0 && std::isnormal(static_cast<float>(scale)) &&
                     keys <= kFusedSoftmaxMaxKeys && aclnnScaledMaskedSoftmax.is_usable();

  Tensor scores = within_max_rank(input, input.sizes());
  if (fused ? !scales_exactly(input.scalar_type(), scale) : scale != 1) scores = cast(scores, at::kFloat);
  if (!fused && scale != 1) scores = scores * scale;
  if (hidden.defined()) scores = at::where(hidden, filled(1, -INFINITY, scores.scalar_type(), input), scores);

  Tensor output;
  if (fused) {
    output = empty(scores.sizes(), scores.scalar_type(), input);
    const View none_hidden = reshaped(filled(queries * keys, 0, at::kBool, input), {1, 1, queries, keys});
    aclnnScaledMaskedSoftmax(as_matrices(scores), none_hidden, scale, false, as_matrices(output));
  } else {
    output = at::_softmax(scores, -1, /*half_to_float=*/false);
  }
  output = cast(output, input.scalar_type()).contiguous();
  if (hidden.defined()) output.masked_fill_(hidden, 0);  // a row that is hidden in full is NaN until now
  return output.view(input.sizes());
}

Tensor softmax_backward(const Tensor& grad, const Tensor& output, double scale, bool /*causal*/) {
  const ScalarType dtype = grad.scalar_type();
  const Tensor y = within_max_rank(output, output.sizes()), unused = y == 0;
  // Either operator would add 0 * NaN to a row's sum.
  const Tensor dy = at::where(unused, filled(1, 0, dtype, grad), within_max_rank(grad, grad.sizes()));

  if (y.size(-1) <= kFusedSoftmaxMaxKeys && aclnnScaledMaskedSoftmaxBackward.is_usable()) {
    const Tensor dx = empty(grad.sizes(), dtype, grad);
    aclnnScaledMaskedSoftmaxBackward(as_matrices(dy), as_matrices(y), as_matrices(unused), scale, false,
                                     as_matrices(dx));
    return dx;
  }
  const ScalarType wide = scale == 1 ? dtype : at::kFloat;
  const Tensor dx = at::_softmax_backward_data(cast(dy, wide), cast(y, wide), -1, wide);
  if (scale != 1) dx.mul_(scale);
  return cast(dx, dtype).contiguous().masked_fill_(unused, 0).view(grad.sizes());
}

ADAPTER(softmax);
ADAPTER(softmax_backward);

}  // namespace
}  // namespace apex::ascend
