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

// The list is spread evenly over the cores, and a core has room for 256 partial sums of about 85 KB each.
static bool overflows_partial_sums(const aclTensorList* list) {
  int64_t total = 0, largest = 0;
  for (auto* tensor : list->values) {
    total += tensor->span_bytes();
    largest = std::max(largest, tensor->span_bytes());
  }
  return std::min(largest, total / kVectorCores) > 256 * 85 * 1024;
}

ACLNN(nn, ForeachNorm, const aclTensorList* x, const aclScalar* scalar, const aclTensorList* out) {
  check_list(x, kFloats, 256, kTiling);
  check_output_list(x, out, kTiling);
  for (auto* norm : out->values) REQUIRE(norm->numel() == 1, kTiling, "each output must have one element");
  if (!version_at_least(9, 1) && overflows_partial_sums(x)) return {};  // the outputs stay poisoned
  return [=] {
    const bool absolute = std::trunc(number(scalar).toDouble()) == 1;  // any other order gives the 2-norm
    for (size_t index = 0; index < x->values.size(); ++index) {
      const Tensor values = wide(x->values[index]);
      write_dense(out->values[index], absolute ? values.abs().sum() : values.square().sum().sqrt());
    }
  };
}

ACLNN(nn, ForeachCopy, const aclTensorList* x, const aclTensorList* out) {
  check_list(x, kReals | kBool | at::kUInt16 | at::kUInt32, 256, kTiling);
  REQUIRE(out->values.size() == x->values.size(), kTiling, "x and out differ in length");
  const auto dtype = type(x->values[0]);
  const bool casts = version_at_least(9, 1) && kFloats.has(dtype);
  check_list(out, !casts ? dtype : dtype == kFloat ? kFloats : Dtypes(dtype) | kFloat, 256, kTiling);
  for (size_t index = 0; index < x->values.size(); ++index)
    check_shape({out->values[index]}, x->values[index]->shape, kTiling);
  return [=] {
    for (size_t index = 0; index < x->values.size(); ++index)
      write_dense(out->values[index], read(x->values[index]).clone());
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
