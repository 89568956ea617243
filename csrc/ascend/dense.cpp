// Linear layers. The products are torch_npu's aclnnAddmm and aclnnMm, which obey torch.npu.matmul.allow_hf32.
// GELU is called here, since torch_npu's picks its form by an environment variable and not by its argument.
#include "adapter.h"

namespace apex::ascend {
namespace {

ACLNN(GeluV2, const aclTensor* x, int64_t approximate, aclTensor* y);
ACLNN(GeluBackwardV2, const aclTensor* gradOutput, const aclTensor* self, char* approximate,
      aclTensor* gradInput);
ACLNN(InplaceAddmm, const aclTensor* selfRef, const aclTensor* mat1, const aclTensor* mat2,
      const aclScalar* beta, const aclScalar* alpha, int8_t cubeMathType);

constexpr int8_t kKeepDtype = 0;
constexpr int64_t kTanhGelu = 1;
constexpr double kGeluLinear = 0.7978845608028654,
                 kGeluCubic = 0.044715 * kGeluLinear;  // the first is √(2/π)

Tensor as_matrix(const Tensor& tensor) { return plain(tensor).reshape({-1, tensor.size(-1)}); }

// GELU is x times this.
Tensor gelu_gate(const Tensor& x) {
  return (x * x).mul_(kGeluCubic).add_(kGeluLinear).mul_(x).tanh().add_(1).mul_(0.5);
}

Tensor tanh_gelu(const Tensor& input) {
  if (!aclnnGeluV2.is_usable()) {
    const Tensor x = cast(input, at::kFloat);
    return cast(gelu_gate(x).mul_(x), input.scalar_type());
  }
  const Tensor output = empty(input.sizes(), input.scalar_type(), input);
  aclnnGeluV2(input, kTanhGelu, output);
  return output;
}

Tensor tanh_gelu_backward(const Tensor& grad, const Tensor& input) {
  if (!aclnnGeluBackwardV2.is_usable()) {
    const Tensor x = cast(input, at::kFloat), gate = gelu_gate(x);
    const Tensor slope = (x * x).mul_(6 * kGeluCubic).add_(2 * kGeluLinear).mul_(gate - gate * gate);
    return cast((gate + x * slope).mul_(grad), grad.scalar_type());
  }
  const Tensor result = empty(grad.sizes(), grad.scalar_type(), grad);
  aclnnGeluBackwardV2(grad, input, "tanh", result);
  return result;
}

std::tuple<Tensor, Tensor> dense(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                                 bool gelu) {
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  const Tensor x = as_matrix(input), columns = plain(weight).t();
  const Tensor y = plain(bias ? at::addmm(plain(*bias), x, columns) : at::mm(x, columns));
  if (!gelu) return {y.view(sizes), {}};
  return {tanh_gelu(y).view(sizes), y.view(sizes)};
}

std::tuple<Tensor, Tensor, Tensor> dense_backward(const Tensor& grad, const Tensor& input,
                                                  const Tensor& weight, const OptionalTensor& pre_gelu,
                                                  std::array<bool, 3> wanted) {
  const Tensor dy = pre_gelu ? tanh_gelu_backward(as_matrix(grad), as_matrix(*pre_gelu)) : as_matrix(grad);
  return {wanted[0] ? plain(at::mm(dy, plain(weight))).view(input.sizes()) : Tensor(),
          wanted[1] ? plain(at::mm(dy.t(), as_matrix(input))) : Tensor(),
          wanted[2] ? cast(dy.sum(0, false, at::kFloat), dy.scalar_type()) : Tensor()};
}

void accumulate_weight_grad(const Tensor& main_grad, const Tensor& grad, const Tensor& input) {
  const Tensor total = plain(main_grad);
  // From CANN 8.5 on, a product of 16-bit matrices reaches a float32 sum unrounded. A sum of one row is taken
  // for a bias, whose kernel 9.1 no longer uses on these chips.
  if (total.dtype() != grad.dtype() && total.size(0) > 1 && is_atlas_a2_or_a3() && cann_is_at_least(8, 5)) {
    aclnnInplaceAddmm(total, plain(grad).t(), plain(input), 1, 1, kKeepDtype);
  } else {
    total.addmm_(cast(grad, total.scalar_type()).t(), cast(input, total.scalar_type()));
  }
  if (!total.is_same(main_grad)) main_grad.copy_(total);
}

ADAPTER(accumulate_weight_grad);
ADAPTER(dense);
ADAPTER(dense_backward);

}  // namespace
}  // namespace apex::ascend
