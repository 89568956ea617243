// Element-wise operators (ops-math: math/). The dtypes are those of Atlas A2 and A3.
#include "operators/operator.h"

namespace cann {

// One operand

// An operator whose result has the dtype of its input.
#define EXACT_UNARY(Name, dtypes, function)                  \
  ACLNN(math, Name, const aclTensor* self, aclTensor* out) { \
    check_dtype({self}, dtypes);                             \
    check_same_dtype(self, {out});                           \
    check_shape({out}, self->shape);                         \
    check_base_format({self, out});                          \
    return [=] { write(out, function(read(self))); };        \
  }

// An operator that casts its result to the dtype of `out`.
#define CASTING_UNARY(Name, inputs, outputs, function)       \
  ACLNN(math, Name, const aclTensor* self, aclTensor* out) { \
    check_dtype({self}, inputs);                             \
    check_dtype({out}, outputs);                             \
    check_castable(type(self), out);                         \
    check_shape({out}, self->shape);                         \
    return [=] { write(out, function(read(self))); };        \
  }

constexpr Dtypes kFractional = kFloats | kDouble | kComplex;

static Tensor magnitude(const Tensor& x) { return x.scalar_type() == kBool ? x.clone() : x.abs(); }

EXACT_UNARY(Abs, kReals | kBool, magnitude)
EXACT_UNARY(Round, kFloats | kDouble | kIndices, at::round)
EXACT_UNARY(Sign, kFloats | kDouble | kIndices | kBool, at::sign)
CASTING_UNARY(Neg, kFractional | kIndices | kChar, kCommon, at::neg)
CASTING_UNARY(Sin, kCommon, kFractional, at::sin)
CASTING_UNARY(Cos, kCommon, kFractional, at::cos)
CASTING_UNARY(Exp, kFractional | kLong | kBool, kFractional, at::exp)
CASTING_UNARY(Sqrt, kCommon, kFractional, at::sqrt)
CASTING_UNARY(Rsqrt, kCommon, kFractional, at::rsqrt)
CASTING_UNARY(Reciprocal, kCommon, kFractional, at::reciprocal)
CASTING_UNARY(Tanh, kFloats | kIntegers | kBool, kFloats, at::tanh)

ACLNN(math, LogicalNot, const aclTensor* self, aclTensor* out) {
  check_dtype({self, out}, kReals | kBool);
  check_shape({out}, self->shape);
  return [=] { write(out, read(self).logical_not()); };
}

ACLNN(math, IsFinite, const aclTensor* self, aclTensor* out) {
  check_dtype({self}, kReals | kBool);
  check_dtype({out}, kBool);
  check_shape({out}, self->shape);
  return [=] { write(out, read(self).isfinite()); };
}

// Two operands

using Binary = std::function<Tensor(const Tensor&, const Tensor&)>;
enum class Result { kPromoted, kQuotient, kTruth };

static void check_result(Result result, at::ScalarType promoted, const aclTensor* out) {
  if (result == Result::kPromoted) check_castable(promoted, out);
  if (result == Result::kQuotient) check_castable(at::isComplexType(promoted) ? promoted : kFloat, out);
}

// Unlike in PyTorch, a tensor without dimensions counts fully in the promotion.
static Kernel binary(const aclTensor* self, const aclTensor* other, const aclTensor* out, Dtypes dtypes,
                     Result result, Binary function) {
  check_dtype({self, other}, dtypes);
  const auto promoted = at::promoteTypes(type(self), type(other));
  check_result(result, promoted, out);
  check_shape({out}, broadcast(self->shape, other->shape));
  return [=] { write(out, function(read(self, promoted), read(other, promoted))); };
}

// The scalar is rounded to a floating tensor's dtype first, so in fp16 it can overflow or vanish.
static Kernel binary(const aclTensor* self, const aclScalar* other, const aclTensor* out, Dtypes dtypes,
                     Result result, Binary function, bool widens_bf16 = false) {
  check_dtype({self}, dtypes);
  auto promoted = type(self);
  if (promoted == kBFloat16 && widens_bf16) promoted = kFloat;
  if (!kFractional.has(promoted) &&
      (result == Result::kQuotient || (type(other) == kDouble && type(out) == kFloat)))
    promoted = kFloat;
  else if (kComplex.has(type(other)) || promoted == kBool ||
           (kIntegers.has(promoted) && kFractional.has(type(other))))
    promoted = at::promoteTypes(promoted, type(other));
  check_result(result, promoted, out);
  check_shape({out}, self->shape);
  return [=] { write(out, function(read(self, promoted), read(other).to(promoted))); };
}

static Binary add_scaled(const aclScalar* alpha, bool subtract) {
  return [=](const Tensor& left, const Tensor& right) {
    const at::Scalar factor =
        left.scalar_type() == kBool ? at::Scalar(number(alpha).toBool()) : number(alpha);
    return subtract ? at::sub(left, right, factor) : at::add(left, right, factor);
  };
}

#define LAMBDA(expression) [](const Tensor& a, const Tensor& b) { return expression; }

#define SCALED_SUM(Name, Other, subtract)                                                                \
  ACLNN(math, Name, const aclTensor* self, const Other* other, const aclScalar* alpha, aclTensor* out) { \
    return binary(self, other, out, kCommon, Result::kPromoted, add_scaled(alpha, subtract));            \
  }                                                                                                      \
  ACLNN(math, Inplace##Name, aclTensor* selfRef, const Other* other, const aclScalar* alpha) {           \
    return plan_##Name(selfRef, other, alpha, selfRef);                                                  \
  }

#define BINARY(Name, Other, ...)                                                 \
  ACLNN(math, Name, const aclTensor* self, const Other* other, aclTensor* out) { \
    return binary(self, other, out, __VA_ARGS__);                                \
  }

#define WITH_INPLACE(Name, Other, ...)                                 \
  BINARY(Name, Other, __VA_ARGS__)                                     \
  ACLNN(math, Inplace##Name, aclTensor* selfRef, const Other* other) { \
    return plan_##Name(selfRef, other, selfRef);                       \
  }

#define COMPARISON(Name, dtypes, function)                                        \
  BINARY(Name##Tensor, aclTensor, dtypes, Result::kTruth, LAMBDA(function(a, b))) \
  BINARY(Name##Scalar, aclScalar, dtypes, Result::kTruth, LAMBDA(function(a, b)))

SCALED_SUM(Add, aclTensor, false)
SCALED_SUM(Adds, aclScalar, false)
SCALED_SUM(Sub, aclTensor, true)
SCALED_SUM(Subs, aclScalar, true)
WITH_INPLACE(Mul, aclTensor, kCommon, Result::kPromoted, LAMBDA(a* b))
WITH_INPLACE(Muls, aclScalar, kCommon, Result::kPromoted, LAMBDA(a* b), /*widens_bf16=*/true)
WITH_INPLACE(Div, aclTensor, kCommon, Result::kQuotient, LAMBDA(a / b))
WITH_INPLACE(Divs, aclScalar, kCommon, Result::kQuotient, LAMBDA(a / b))
BINARY(Maximum, aclTensor, kReals | kBool, Result::kPromoted, at::maximum)
BINARY(Minimum, aclTensor, kReals | kBool, Result::kPromoted, at::minimum)
BINARY(LogicalAnd, aclTensor, kCommon, Result::kTruth, at::logical_and)
BINARY(LogicalOr, aclTensor, kCommon, Result::kTruth, at::logical_or)
COMPARISON(Eq, kCommon, at::eq)
COMPARISON(Ne, kCommon, at::ne)
COMPARISON(Lt, kReals | kBool, at::lt)
COMPARISON(Le, kReals | kBool, at::le)
COMPARISON(Gt, kReals | kBool, at::gt)
COMPARISON(Ge, kReals | kBool, at::ge)

// Three operands

ACLNN(math, SWhere, const aclTensor* condition, const aclTensor* self, const aclTensor* other,
      aclTensor* out) {
  check_dtype({condition}, Dtypes(kBool) | kByte);
  check_dtype({self, other, out}, kEvery);
  check_shape({out}, broadcast(condition->shape, broadcast(self->shape, other->shape)));
  const auto promoted = at::promoteTypes(type(self), type(other));
  return [=] { write(out, at::where(read(condition, kBool), read(self, promoted), read(other, promoted))); };
}

ACLNN(math, Clamp, const aclTensor* self, NULLABLE const aclScalar* clipValueMin,
      NULLABLE const aclScalar* clipValueMax, aclTensor* out) {
  REQUIRE(clipValueMin || clipValueMax, kInvalid, "at least one bound is needed");
  check_dtype({self, out}, kReals);
  check_shape({out}, self->shape);
  auto promoted = type(self);
  for (auto* bound : {clipValueMin, clipValueMax})
    if (bound && kIntegers.has(promoted) && kFractional.has(type(bound))) promoted = kFloat;
  check_castable(promoted, out);
  return [=] {
    Tensor result = read(self, promoted);
    if (clipValueMin) result = result.maximum(read(clipValueMin).to(promoted));
    if (clipValueMax) result = result.minimum(read(clipValueMax).to(promoted));
    write(out, result);
  };
}

ACLNN(math, ClampMin, const aclTensor* self, const aclScalar* clipValueMin, aclTensor* out) {
  return plan_Clamp(self, clipValueMin, nullptr, out);
}

ACLNN(math, ClampMax, const aclTensor* self, const aclScalar* clipValueMax, aclTensor* out) {
  return plan_Clamp(self, nullptr, clipValueMax, out);
}

#define ACCUMULATING(Name, dtypes, function)                                                            \
  ACLNN(math, Name, const aclTensor* self, const aclTensor* tensor1, const aclTensor* tensor2,          \
        const aclScalar* value, aclTensor* out) {                                                       \
    check_dtype({self, tensor1, tensor2}, dtypes);                                                      \
    const auto promoted = at::promoteTypes(type(self), at::promoteTypes(type(tensor1), type(tensor2))); \
    check_castable(promoted, out);                                                                      \
    check_shape({out}, broadcast(self->shape, broadcast(tensor1->shape, tensor2->shape)));              \
    return [=] {                                                                                        \
      write(out, function(read(self, promoted), read(tensor1, promoted), read(tensor2, promoted),       \
                          number(value)));                                                              \
    };                                                                                                  \
  }                                                                                                     \
  ACLNN(math, Inplace##Name, aclTensor* selfRef, const aclTensor* tensor1, const aclTensor* tensor2,    \
        const aclScalar* value) {                                                                       \
    return plan_##Name(selfRef, tensor1, tensor2, value, selfRef);                                      \
  }

ACCUMULATING(Addcmul, kFloats | kDouble | kIndices | kChar | kByte, at::addcmul)
ACCUMULATING(Addcdiv, kFloats | kDouble | kLong, at::addcdiv)

}  // namespace cann
