// Reductions (ops-math: math/reduce_*; ops-nn: norm/lp_norm_v2).
#include "operators/operator.h"

namespace cann {

// Returns the reduced axes. An empty list means all of them.
static Dims check_reduction(const aclTensor* self, const aclIntArray* dims, bool keep, const aclTensor* out) {
  Dims axes, shape;
  for (int64_t dim : dims->values) {
    const int64_t axis = check_axis(self, dim);
    REQUIRE(!std::ranges::count(axes, axis), kInvalid, "axis ", axis, " is listed twice");
    axes.push_back(axis);
  }
  for (int64_t axis = 0; axis < self->rank(); ++axis) {
    if (dims->values.empty()) axes.push_back(axis);
    const bool reduced = std::ranges::count(axes, axis);
    if (keep || !reduced) shape.push_back(reduced ? 1 : self->shape[axis]);
  }
  if (out->numel() != 1 || product(shape) != 1) check_shape({out}, shape);
  return axes;
}

ACLNN(math, ReduceSum, const aclTensor* self, const aclIntArray* dims, bool keepDims, aclDataType dtype,
      aclTensor* out) {
  check_dtype({self}, kCommon);
  check_dtype({out}, type(dtype));
  const Dims axes = check_reduction(self, dims, keepDims, out);
  return [=] { write(out, read(self, type(out)).sum(axes, keepDims)); };
}

ACLNN(math, Mean, const aclTensor* self, const aclIntArray* dim, bool keepDim, aclDataType dtype,
      aclTensor* out) {
  check_dtype({self, out}, kReals | kComplex);
  check_castable(type(dtype), out);
  const Dims axes = check_reduction(self, dim, keepDim, out);
  return [=] {
    write(out,
          read(self, type(dtype)).mean(axes, keepDim, kIntegers.has(type(dtype)) ? kDouble : type(dtype)));
  };
}

ACLNN(math, Amax, const aclTensor* self, const aclIntArray* dim, bool keepDim, aclTensor* out) {
  check_dtype({self}, kReals | kBool);
  check_same_dtype(self, {out});
  const Dims axes = check_reduction(self, dim, keepDim, out);
  for (int64_t axis : axes) REQUIRE(!self->rank() || self->shape[axis], kInvalid, "axis ", axis, " is empty");
  return [=] { write(out, read(self).amax(axes, keepDim)); };
}

#define TRUTH_REDUCTION(Name, function)                                                              \
  ACLNN(math, Name, const aclTensor* self, const aclIntArray* dim, bool keepdim, aclTensor* out) {   \
    check_dtype({self}, kReals | kBool);                                                             \
    check_dtype({out}, Dtypes(kBool) | kByte);                                                       \
    const Dims axes = check_reduction(self, dim, keepdim, out);                                      \
    return [=] { write(out, function(read(self, kBool), at::OptionalIntArrayRef(axes), keepdim)); }; \
  }

TRUTH_REDUCTION(Any, at::any)
TRUTH_REDUCTION(All, at::all)

ACLNN(nn, LinalgVectorNorm, const aclTensor* self, const aclScalar* ord, const aclIntArray* dims,
      bool keepDims, const aclDataType dtype, aclTensor* out) {
  check_dtype({self, out}, kFloats);
  check_dtype({out}, type(dtype));
  const Dims axes = check_reduction(self, dims, keepDims, out);
  const PlainDispatch plain;
  const double order = number(ord).toDouble();
  const bool usual = std::isinf(order) || order == 0 || order == 1 || order == 2 || order == 3;
  REQUIRE(usual || version_at_least(9, 0), kInvalid, "ord must be 0, 1, 2, 3 or infinite");
  return [=] {
    if (self->empty()) return write(out, at::zeros({}));
    // ATen's own 2-norm adds in order, which loses more digits than a device does.
    write(out, order == 2 ? wide(self).square().sum(axes, keepDims).sqrt()
                          : at::linalg_vector_norm(wide(self), order, axes, keepDims));
  };
}

}  // namespace cann
