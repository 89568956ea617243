// Matrix products and GELU (ops-nn: matmul/, activation/gelu*).
#include "operators/operator.h"

namespace cann {

enum CubeMathType { kKeepDtype, kAllowHF32, kUseFP16, kUseHF32, kUseFP32Add };

// Returns the dtype in which the matrices are multiplied.
static at::ScalarType check_product(const aclTensor* left, const aclTensor* right, const aclTensor* out,
                                    int math) {
  check_dtype({left, right, out}, kFloats);
  check_base_format({left, right, out});  // FRACTAL_NZ weights have entry points of their own
  REQUIRE(kKeepDtype <= math && math <= kUseFP32Add, kInvalid, "unknown cubeMathType ", math);
  const auto promoted = at::promoteTypes(type(left), type(right));
  return math == kUseFP16 && promoted == kFloat ? kHalf : promoted;
}

// Sums in fp32, and leaves the rounding to the caller.
static Tensor multiply(const aclTensor* left, const aclTensor* right, at::ScalarType dtype, int math) {
  const auto operand = [&](const aclTensor* tensor) {
    const Tensor values = read(tensor, dtype).to(kFloat);
    if (dtype != kFloat || (math != kAllowHF32 && math != kUseHF32)) return values;
    return values.view(kInt)
        .add(1 << 11)
        .bitwise_and(-(1 << 12))
        .view(kFloat);  // HF32 has 11 bits of mantissa
  };
  return at::matmul(operand(left), operand(right));
}

// From CANN 8.5 an fp32 output gets the sum itself. No source says so of older releases, so there it is
// rounded.
static Tensor rounded(const Tensor& sum, at::ScalarType dtype, const aclTensor* out) {
  return type(out) == kFloat && version_at_least(8, 5) ? sum : sum.to(dtype);
}

static Dims check_matrices(const aclTensor* left, const aclTensor* right) {
  REQUIRE(left->rank() && right->rank() && left->rank() <= 6 && right->rank() <= 6, kInvalid,
          "the operands must have 1 to 6 dimensions");
  const auto batch = [](const Dims& shape) {
    return Dims(shape.begin(), shape.end() - std::min<size_t>(shape.size(), 2));
  };
  REQUIRE(left->shape.back() == right->shape.end()[right->rank() > 1 ? -2 : -1], kInvalid, "shapes ",
          to_json(left->shape), " and ", to_json(right->shape), " cannot be multiplied");
  Dims shape = broadcast(batch(left->shape), batch(right->shape));
  if (left->rank() > 1) shape.push_back(left->shape.end()[-2]);
  if (right->rank() > 1) shape.push_back(right->shape.back());
  return shape;
}

ACLNN(nn, Matmul, const aclTensor* self, const aclTensor* mat2, aclTensor* out, int8_t cubeMathType) {
  const auto dtype = check_product(self, mat2, out, cubeMathType);
  REQUIRE(cubeMathType != kKeepDtype || type(self) != kFloat || type(out) != kHalf, kInvalid,
          "an fp32 product cannot go to an fp16 out");
  REQUIRE(product(check_matrices(self, mat2)) == out->numel(), kInnerNull,
          "out has the wrong number of elements");
  return
      [=] { write(out, rounded(multiply(self, mat2, dtype, cubeMathType), dtype, out).reshape(out->shape)); };
}

#define MATRIX_PRODUCT(Name, rank)                                                                     \
  ACLNN(nn, Name, const aclTensor* self, const aclTensor* mat2, aclTensor* out, int8_t cubeMathType) { \
    const auto dtype = check_product(self, mat2, out, cubeMathType);                                   \
    check_rank({self, mat2}, rank);                                                                    \
    check_shape({out}, check_matrices(self, mat2));                                                    \
    return [=] { write(out, rounded(multiply(self, mat2, dtype, cubeMathType), dtype, out)); };        \
  }

MATRIX_PRODUCT(Mm, 2)
MATRIX_PRODUCT(BatchMatMul, 3)

ACLNN(nn, Addmm, const aclTensor* self, const aclTensor* mat1, const aclTensor* mat2, const aclScalar* beta,
      const aclScalar* alpha, aclTensor* out, int8_t cubeMathType) {
  const auto dtype = check_product(mat1, mat2, out, cubeMathType);
  check_dtype({self}, kFloats);
  check_base_format({self});
  check_rank({mat1, mat2}, 2);
  const Dims shape = check_matrices(mat1, mat2);
  REQUIRE(broadcast(self->shape, shape) == shape, kInvalid, "self does not broadcast to ", to_json(shape));
  if (product(shape) == 0 && out->empty()) return {};
  check_shape({out}, shape);
  return [=] {
    Tensor sum = multiply(mat1, mat2, dtype, cubeMathType);
    if (type(out) == kFloat) sum = rounded(sum, dtype, out).to(kFloat);
    sum = sum * number(alpha);
    write(out, number(beta).toFloat() == 0 ? sum : sum + wide(self) * number(beta));
  };
}

ACLNN(nn, InplaceAddmm, const aclTensor* selfRef, const aclTensor* mat1, const aclTensor* mat2,
      const aclScalar* beta, const aclScalar* alpha, int8_t cubeMathType) {
  return plan_Addmm(selfRef, mat1, mat2, beta, alpha, const_cast<aclTensor*>(selfRef), cubeMathType);
}

// Any value but 1 means the erf form.
ACLNN(nn, GeluV2, const aclTensor* x, int64_t approximate, aclTensor* y) {
  check_dtype({x}, kFloats);
  check_same_dtype(x, {y});
  check_shape({y}, x->shape);
  return [=] { write(y, at::gelu(wide(x), approximate == 1 ? "tanh" : "none")); };
}

ACLNN(nn, GeluBackwardV2, const aclTensor* gradOutput, const aclTensor* self, char* approximate,
      aclTensor* gradInput) {
  check_dtype({gradOutput, self}, kFloats);
  check_dtype({gradInput}, at::promoteTypes(type(gradOutput), type(self)));
  check_shape({gradInput}, broadcast(gradOutput->shape, self->shape));
  const std::string form = approximate;
  REQUIRE(form == "none" || form == "tanh", kInvalid, "approximate must be \"none\" or \"tanh\"");
  return [=] {
    const auto operands = at::broadcast_tensors({wide(gradOutput), wide(self)});
    write(gradInput, at::gelu_backward(operands[0], operands[1], form));
  };
}

// torch_npu's gelu calls this pair by default, whatever `approximate` says.
ACLNN(nn, Gelu, const aclTensor* self, aclTensor* out) { return plan_GeluV2(self, 1, out); }

ACLNN(nn, GeluBackward, const aclTensor* gradOutput, const aclTensor* self, const aclTensor* gradInput) {
  return plan_GeluBackwardV2(gradOutput, self, std::string("tanh").data(), const_cast<aclTensor*>(gradInput));
}

}  // namespace cann
