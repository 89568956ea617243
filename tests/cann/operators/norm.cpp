// LayerNorm and RMSNorm (ops-nn: norm/layer_norm_v4, layer_norm_grad_v3, rms_norm, rms_norm_grad).
#include "operators/operator.h"

namespace cann {

// A tensor seen as rows, each of which is normalized.
struct Rows {
  Rows(const aclTensor* input, const Dims& normalized, int code) {
    const int64_t leading = input->rank() - std::ssize(normalized);
    REQUIRE(!normalized.empty() && leading >= 0 &&
                Dims(input->shape.begin() + leading, input->shape.end()) == normalized,
            code, name_of(input), " has shape ", to_json(input->shape), ", which does not end in ",
            to_json(normalized));
    outer = statistics = Dims(input->shape.begin(), input->shape.begin() + leading);
    statistics.resize(input->rank(), 1);
    count = product(outer);
    width = product(normalized);
  }
  Tensor of(const aclTensor* tensor) const { return wide(tensor).reshape({count, width}); }
  Dims outer, statistics;
  int64_t count, width;
};

static Tensor row_mean(const Tensor& rows) { return rows.mean(1, true); }

static void check_weight_dtype(const aclTensor* input, const aclTensor* weight) {
  if (weight && type(weight) != kFloat) check_same_dtype(input, {weight});
}

static Kernel layer_norm(const aclTensor* input, const aclIntArray* normalized, const aclTensor* weight,
                         const aclTensor* bias, float eps, const aclTensor* out, const aclTensor* mean_out,
                         const aclTensor* rstd_out, bool fast) {
  check_dtype({input, weight, bias, out, mean_out, rstd_out}, kFloats);
  check_weight_dtype(input, weight);
  check_weight_dtype(input, bias);
  check_same_dtype(weight, {bias});
  const Rows rows(input, normalized->values, kInvalid);
  check_shape({weight, bias}, normalized->values);
  check_shape({out}, input->shape);
  if (rows.count == 0) return {};
  if (rows.width == 0) return [=] { write(mean_out, at::zeros({})), write(rstd_out, at::full({}, NAN)); };
  check_view_copy(mean_out, rows.statistics);
  check_view_copy(rstd_out, rows.statistics);
  REQUIRE(!fast || out->dtype == input->dtype, kInnerNull, "out must have the dtype of input");
  REQUIRE(!fast || rows.width <= 583705600, kInnerNull, "the normalized axes are too long");

  // The V4 kernel keeps its statistics in fp32. V3, which serves all other cases, keeps them in the weight's
  // dtype.
  const auto weight_type = type(weight ? weight : bias ? bias : input);
  const bool aligned = rows.width * element_type(input->dtype).bytes % 32 == 0;
  const bool v4 = fast || (!aligned && rows.width < 64) ||
                  (weight_type == kBFloat16 && (rows.width == 1024 || rows.width == 4096));
  if (v4 && input->numel() > UINT32_MAX) return {};  // its offsets wrap; here the outputs stay poisoned
  const auto statistics_type = v4 ? kFloat : weight_type;
  return [=] {
    const Tensor x = rows.of(input), mean = row_mean(x.to(kDouble)).to(kFloat), centred = x - mean;
    const Tensor rstd = (row_mean(centred.square()) + eps).rsqrt();
    Tensor y = centred * rstd;
    if (weight) y = y * wide(weight).flatten();
    if (bias) y = y + wide(bias).flatten();
    write(out, y.to(type(input)).view(input->shape));
    write(mean_out, mean.to(statistics_type).view(rows.statistics));
    write(rstd_out, rstd.to(statistics_type).view(rows.statistics));
  };
}

#define LAYER_NORM(Name, fast)                                                                         \
  ACLNN(nn, Name, const aclTensor* input, const aclIntArray* normalizedShape,                          \
        NULLABLE const aclTensor* weightOptional, NULLABLE const aclTensor* biasOptional, double eps,  \
        aclTensor* out, NULLABLE aclTensor* meanOutOptional, NULLABLE aclTensor* rstdOutOptional) {    \
    return layer_norm(input, normalizedShape, weightOptional, biasOptional, eps, out, meanOutOptional, \
                      rstdOutOptional, fast);                                                          \
  }

LAYER_NORM(LayerNorm, false)
LAYER_NORM(FastLayerNorm, true)

ACLNN(nn, LayerNormBackward, const aclTensor* gradOut, const aclTensor* input,
      const aclIntArray* normalizedShape, const aclTensor* mean, const aclTensor* rstd,
      NULLABLE const aclTensor* weightOptional, NULLABLE const aclTensor* biasOptional,
      const aclBoolArray* outputMask, NULLABLE aclTensor* gradInputOut, NULLABLE aclTensor* gradWeightOut,
      NULLABLE aclTensor* gradBiasOut) {
  const auto& mask = outputMask->values;
  REQUIRE(mask.size() == 3, kInvalid, "outputMask must have 3 entries");
  const aclTensor *dx = mask[0] ? gradInputOut : nullptr, *dweight = mask[1] ? gradWeightOut : nullptr,
                  *dbias = mask[2] ? gradBiasOut : nullptr;
  REQUIRE(mask[0] == !!dx && mask[1] == !!dweight && mask[2] == !!dbias, kNullPointer,
          "outputMask asks for an output that is null");
  check_dtype(
      {gradOut, input, mean, rstd, weightOptional, biasOptional, gradInputOut, gradWeightOut, gradBiasOut},
      kFloats);
  check_same_dtype(input, {gradOut});
  check_weight_dtype(input, weightOptional);
  const Dims& normalized = normalizedShape->values;
  const Rows rows(input, normalized, kInvalid);
  check_shape({weightOptional, biasOptional}, normalized);
  check_shape({gradOut, dx}, input->shape);
  check_shape({rstd}, mean->shape);
  REQUIRE(mean->numel() == rows.count, kInvalid, "mean must have an element per row");
  // The entry point drops the status of its last copies, so a gradient in another shape is left unwritten.
  for (auto* gradient : {&dweight, &dbias}) {
    REQUIRE(!*gradient || (*gradient)->numel() == rows.width, kInvalid, name_of(*gradient),
            " must have an element per column");
    if (*gradient && rows.count && rows.width > 1 && (*gradient)->shape != normalized) *gradient = nullptr;
  }
  if (input->empty()) return [=] { write(dweight, at::zeros({})), write(dbias, at::zeros({})); };
  return [=] {
    const Tensor dy = rows.of(gradOut), scale = wide(rstd).reshape({-1, 1});
    const Tensor x_hat = (rows.of(input) - wide(mean).reshape({-1, 1})) * scale;
    const Tensor g = weightOptional ? dy * wide(weightOptional).flatten() : dy;
    write(dweight, (dy * x_hat).sum(0).view(normalized));
    write(dbias, dy.sum(0).view(normalized));
    write(dx, ((g - row_mean(g) - x_hat * row_mean(g * x_hat)) * scale).to(type(input)).view(input->shape));
  };
}

ACLNN(nn, RmsNorm, const aclTensor* x, const aclTensor* gamma, double epsilon, const aclTensor* yOut,
      const aclTensor* rstdOut) {
  if (yOut->empty() && rstdOut->empty()) return {};
  check_dtype({x}, kFloats);
  check_weight_dtype(x, gamma);
  check_same_dtype(x, {yOut});
  check_dtype({rstdOut}, kFloat);
  check_base_format({x, gamma, yOut, rstdOut});
  const Rows rows(x, gamma->shape, kTiling);
  check_shape({yOut}, x->shape, kTiling);
  REQUIRE(!x->empty(), kTiling, "x is empty");
  for (int64_t axis = 0; axis < rstdOut->rank(); ++axis)
    REQUIRE(rstdOut->shape[axis] == 1 || (axis < x->rank() && rstdOut->shape[axis] == x->shape[axis]),
            kTiling, "each axis of rstdOut must be 1 or that of x");
  REQUIRE(epsilon >= 0, kTiling, "epsilon is negative");
  if (!version_at_least(9, 0) && x->numel() > UINT32_MAX) return {};  // its offsets wrap
  return [=] {
    const Tensor values = rows.of(x), rstd = (row_mean(values.square()) + float(epsilon)).rsqrt();
    write_dense(yOut, values * rstd * wide(gamma).flatten());
    write_dense(rstdOut, rstd);
  };
}

ACLNN(nn, RmsNormGrad, const aclTensor* dy, const aclTensor* x, const aclTensor* rstd, const aclTensor* gamma,
      const aclTensor* dxOut, const aclTensor* dgammaOut) {
  if (dxOut->empty() && dgammaOut->empty()) return {};
  check_dtype({x}, kFloats);
  check_weight_dtype(x, gamma);
  check_same_dtype(x, {dy, dxOut});
  check_dtype({rstd, dgammaOut}, kFloat);
  check_base_format({dy, x, rstd, gamma, dxOut, dgammaOut});
  const Rows rows(x, gamma->shape, kTiling);
  check_shape({dy, dxOut}, x->shape, kTiling);
  check_shape({dgammaOut}, gamma->shape, kTiling);
  Dims leading = rstd->shape;
  leading.resize(rows.outer.size(), 1);
  REQUIRE(leading == rows.outer, kTiling, "rstd must begin with the axes of x that are not normalized");
  REQUIRE(!x->empty(), kTiling, "x is empty");
  return [=] {
    const Tensor scale = wide(rstd).flatten().narrow(0, 0, rows.count).view({-1, 1});
    const Tensor x_hat = rows.of(x) * scale, g = rows.of(dy) * wide(gamma).flatten();
    write_dense(dgammaOut, (rows.of(dy) * x_hat).sum(0));
    write_dense(dxOut, (g - x_hat * row_mean(g * x_hat)) * scale);
  };
}

}  // namespace cann
