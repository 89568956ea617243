// Softmax (ops-nn: activation/softmax_v2, softmax_grad; vfusion/scaled_masked_softmax_v2 and _grad_v2).
#include "operators/operator.h"

namespace cann {

static Tensor softmax_gradient(const Tensor& dy, const Tensor& y, int64_t axis) {
  return y * (dy - (dy * y).sum(axis, true));
}

ACLNN(nn, Softmax, const aclTensor* self, int64_t dim, aclTensor* out) {
  if (self->empty()) return {};
  check_dtype({self, out}, kFloats | kDouble);
  check_axis(self, dim);
  check_shape({out}, self->shape);
  return [=] { write(out, read(self).softmax(dim)); };
}

ACLNN(nn, SoftmaxBackward, const aclTensor* gradOutput, const aclTensor* output, int64_t dim,
      aclTensor* out) {
  if (gradOutput->empty() || output->empty()) return {};
  check_dtype({gradOutput}, kFloats);
  check_same_dtype(gradOutput, {output});
  check_axis(gradOutput, dim);
  check_shape({output, out}, gradOutput->shape);
  return [=] { write(out, softmax_gradient(wide(gradOutput), wide(output), dim).to(type(output))); };
}

static void check_scores(const aclTensor* scores, const aclTensor* mask, bool triangular) {
  check_dtype({scores}, kFloats);
  check_dtype({mask}, kBool);
  check_rank({scores, mask}, 4);
  for (int axis = 0; axis < 4; ++axis)
    REQUIRE(mask->shape[axis] == scores->shape[axis] || (axis < 2 && mask->shape[axis] == 1), kInvalid,
            "a mask of shape ", to_json(mask->shape), " does not fit scores of shape ",
            to_json(scores->shape));
  REQUIRE(scores->shape[3] <= 4096, kInvalid, "there are more than 4096 keys");
  REQUIRE(!triangular, kInvalid, "the fixed triangular mask is not supported");
}

ACLNN(nn, ScaledMaskedSoftmax, NULLABLE const aclTensor* x, NULLABLE const aclTensor* mask, double scale,
      bool fixedTriuMask, NULLABLE aclTensor* y) {
  REQUIRE(x && mask && y, kInnerNull, "x, mask and y must not be null");
  check_scores(x, mask, fixedTriuMask);
  check_same_dtype(x, {y});
  check_rank({y}, 4);
  REQUIRE(x->shape[3] > 0, kInvalid, "there are no keys");
  if (y->empty()) return {};
  check_base_format({x, mask, y});
  return [=] {
    // fp16 is scaled in fp16, by a scale rounded to fp16. Hidden scores are -10000, not -infinity.
    const Tensor scaled =
        type(x) == kHalf ? (read(x) * float(at::Half(scale))).to(kFloat) : wide(x) * float(scale);
    write_dense(y, scaled.masked_fill(read(mask), -10000).softmax(-1));
  };
}

ACLNN(nn, ScaledMaskedSoftmaxBackward, const aclTensor* gradOutput, const aclTensor* y, const aclTensor* mask,
      double scale, bool fixTriuMask, aclTensor* out) {
  check_scores(gradOutput, mask, fixTriuMask);
  check_dtype({y, out}, kFloats);
  check_base_format({gradOutput, y, mask, out});
  check_shape({y, out}, gradOutput->shape);
  out->dtype = gradOutput->dtype;  // overwritten, not checked
  if (out->empty()) return {};
  check_same_dtype(gradOutput, {y});
  return [=] {
    write_dense(out,
                (softmax_gradient(wide(gradOutput), wide(y), -1) * float(scale)).masked_fill(read(mask), 0));
  };
}

}  // namespace cann
