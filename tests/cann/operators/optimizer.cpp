// Optimizer steps and operators on lists (ops-nn: optim/, foreach/).
#include "operators/operator.h"

namespace cann {

ACLNN(nn, ApplyAdamWV2, aclTensor* varRef, aclTensor* mRef, aclTensor* vRef,
      NULLABLE aclTensor* maxGradNormOptionalRef, const aclTensor* grad, const aclTensor* step, float lr,
      float beta1, float beta2, float weightDecay, float eps, bool amsgrad, bool maximize) {
  REQUIRE(!amsgrad || maxGradNormOptionalRef, kNullPointer, "amsgrad needs maxGradNormOptionalRef");
  check_dtype({varRef, mRef, vRef, maxGradNormOptionalRef, grad}, kFloats);
  check_dtype({step}, Dtypes(kFloat) | kLong);
  check_shape({mRef, vRef, maxGradNormOptionalRef, grad}, varRef->shape);
  REQUIRE(step->numel() == 1, kInvalid, "step must have one element");
  return [=] {
    const float count = wide(step).item<float>() + 1;  // the kernel adds 1, and does not store the sum
    const Tensor g = maximize ? -wide(grad) : wide(grad);
    const Tensor m = wide(mRef) * beta1 + g * (1 - beta1), v = wide(vRef) * beta2 + g.square() * (1 - beta2);
    const Tensor largest = amsgrad ? v.maximum(wide(maxGradNormOptionalRef)) : v;
    const Tensor denominator = largest.sqrt() / std::sqrt(1 - std::pow(beta2, count)) + eps;
    write(varRef,
          wide(varRef) * (1 - lr * weightDecay) - m / denominator * (lr / (1 - std::pow(beta1, count))));
    write(mRef, m);
    write(vRef, v);
    if (amsgrad) write(maxGradNormOptionalRef, largest);
  };
}

// A list holds one dtype, and no more tensors than its operator's tiling data has room for.
static void check_list(const aclTensorList* list, Dtypes dtypes, size_t limit, int code) {
  REQUIRE(!list->values.empty() && list->values.size() <= limit, code, name_of(list), " must hold 1 to ",
          limit, " tensors");
  for (auto* tensor : list->values) {
    check_dtype({tensor}, dtypes);
    check_same_dtype(list->values[0], {tensor});
    check_base_format({tensor});
  }
}

static void check_output_list(const aclTensorList* x, const aclTensorList* out, int code) {
  REQUIRE(out->values.size() == x->values.size(), code, "x and out differ in length");
  check_list(out, type(x->values[0]), x->values.size(), code);
}

ACLNN(nn, ForeachNorm, const aclTensorList* x, const aclScalar* scalar, const aclTensorList* out) {
  check_list(x, kFloats, 256, kTiling);
  check_output_list(x, out, kTiling);
  for (auto* norm : out->values) REQUIRE(norm->numel() == 1, kTiling, "each output must have one element");
  return [=] {
    const double order = std::trunc(number(scalar).toDouble()) == 1 ? 1 : 2;  // there is no other kernel
    for (size_t index = 0; index < x->values.size(); ++index)
      write_dense(out->values[index], at::linalg_vector_norm(wide(x->values[index]).to(at::kDouble), order));
  };
}

ACLNN(nn, ForeachMulScalarV2, const aclTensorList* x, const aclScalar* scalar, aclTensorList* out) {
  if (x->values.empty() && out->values.empty()) return {};
  check_list(x, kFloats | kInt, 50, kInvalid);
  check_output_list(x, out, kInvalid);
  for (size_t index = 0; index < x->values.size(); ++index)
    check_shape({out->values[index]}, x->values[index]->shape);
  const auto dtype = type(x->values[0]), scalar_type = dtype == kBFloat16 ? kFloat : dtype;
  REQUIRE(type(scalar) == scalar_type || type(scalar) == (dtype == kInt ? kLong : kDouble), kInvalid,
          "a scalar of dtype ", type(scalar), " does not suit a list of ", dtype);
  return [=] {
    for (size_t index = 0; index < x->values.size(); ++index)
      write_dense(out->values[index], read(x->values[index], scalar_type) * read(scalar).to(scalar_type));
  };
}

ACLNN(nn, ForeachNonFiniteCheckAndUnscale, const aclTensorList* scaledGrads, const aclTensor* foundInf,
      const aclTensor* invScale) {
  check_list(scaledGrads, kFloats, 256, kTiling);
  check_dtype({foundInf, invScale}, kFloat);
  for (auto* gradient : scaledGrads->values)
    REQUIRE(!gradient->empty(), kTiling, "scaledGrads has an empty member");
  REQUIRE(foundInf->numel() == 1 && invScale->numel() == 1, kTiling,
          "foundInf and invScale must have one element");
  return [=] {
    for (auto* gradient : scaledGrads->values) {
      if (!read(gradient).isfinite().all().item<bool>()) write(foundInf, at::ones({}));
      // The list is declared as an input, so a strided member is scaled in a temporary copy.
      if (gradient->contiguous()) write(gradient, wide(gradient) * wide(invScale).item());
    }
  };
}

}  // namespace cann
