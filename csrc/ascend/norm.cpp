// LayerNorm and RMSNorm. Every tensor goes to aclnn as [rows, width].
#include "adapter.h"

namespace apex::ascend {
namespace {

ACLNN(LayerNorm, const aclTensor* input, const aclIntArray* normalizedShape, const aclTensor* weight,
      const aclTensor* bias, double eps, aclTensor* out, aclTensor* meanOut, aclTensor* rstdOut);
ACLNN(FastLayerNorm, const aclTensor* input, const aclIntArray* normalizedShape, const aclTensor* weight,
      const aclTensor* bias, double eps, aclTensor* out, aclTensor* meanOut, aclTensor* rstdOut);
ACLNN(LayerNormBackward, const aclTensor* gradOut, const aclTensor* input, const aclIntArray* normalizedShape,
      const aclTensor* mean, const aclTensor* rstd, const aclTensor* weight, const aclTensor* bias,
      const aclBoolArray* outputMask, aclTensor* gradInputOut, aclTensor* gradWeightOut,
      aclTensor* gradBiasOut);
ACLNN(RmsNorm, const aclTensor* x, const aclTensor* gamma, double epsilon, const aclTensor* yOut,
      const aclTensor* rstdOut);
ACLNN(RmsNormGrad, const aclTensor* dy, const aclTensor* x, const aclTensor* rstd, const aclTensor* gamma,
      const aclTensor* dxOut, const aclTensor* dgammaOut);

constexpr int64_t kFastLayerNormMaxWidth = 583'705'600;
constexpr int64_t kMaxElementsPerLaunch = UINT32_MAX;  // the forward kernels' offsets have 32 bits
constexpr double kSmallestDivisor = 0x1p-20;           // as in the portable back end

struct Rows {
  Rows(const Tensor& tensor, IntArrayRef shape)
      : width(c10::multiply_integers(shape)), count(tensor.numel() / width) {}

  View of(const Tensor& tensor) const { return reshaped(tensor, {count, width}); }
  Tensor widened(const Tensor& tensor) const { return cast(tensor, at::kFloat).reshape({count, width}); }

  // One row of the statistics, as a column.
  View column(const Tensor& stats, int64_t row) const {
    return {stats, {count, 1}, {stats.stride(1), 1}, stats.storage_offset() + row * stats.stride(0)};
  }

  // A weight or bias, or `neutral` everywhere in its place: aclnn would fill one on each call, if at all.
  View parameter(const OptionalTensor& given, double neutral, ScalarType dtype, const Tensor& beside) const {
    return reshaped(given ? cast(*given, dtype) : filled(width, neutral, dtype, beside), width);
  }

  // Calls `launch` on the same rows of each view, in as few parts as the kernels can index.
  template <class... Views>
  void in_parts(auto launch, Views... views) const {
    const int64_t step = std::max<int64_t>(kMaxElementsPerLaunch / width, 1);
    for (int64_t left = count; left > 0; left -= step) {
      ((views.sizes[0] = std::min(step, left)), ...);
      launch(views...);
      ((views.offset += step * views.strides[0]), ...);
    }
  }

  int64_t width, count;
};

// The kernels have one dtype for their input and output, so two that differ meet in float32.
ScalarType shared_dtype(ScalarType first, ScalarType second) { return first == second ? first : at::kFloat; }

// They take weight and bias in one dtype: that of the data, or float32.
ScalarType parameter_dtype(const Tensor& data, const OptionalTensor& weight, const OptionalTensor& bias) {
  const auto differs = [&](const OptionalTensor& tensor) {
    return tensor && tensor->dtype() != data.dtype();
  };
  return differs(weight) || differs(bias) ? at::kFloat : data.scalar_type();
}

std::tuple<Tensor, Tensor> composed_rms_norm(const Rows& rows, const Tensor& input,
                                             const OptionalTensor& weight, double eps, ScalarType dtype) {
  const Tensor x = rows.widened(input), rstd = (x * x).mean(1, true).add_(eps).rsqrt();
  Tensor y = x * rstd;
  if (weight) y.mul_(plain(*weight).flatten());
  return {cast(y, dtype).contiguous().view(input.sizes()), rstd.view({1, rows.count})};
}

std::tuple<Tensor, Tensor> norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                                IntArrayRef shape, double eps, bool rms, ScalarType dtype) {
  const Rows rows(input, shape);
  if (rms && !(aclnnRmsNorm.is_usable() && eps >= 0 && rows.width <= kMaxElementsPerLaunch))
    return composed_rms_norm(rows, input, weight, eps, dtype);

  const Tensor x = cast(input, shared_dtype(input.scalar_type(), dtype));
  const Tensor y = empty(x.sizes(), x.scalar_type(), x),
               stats = empty({rms ? 1 : 2, rows.count}, at::kFloat, x);
  if (rms) {
    const View gamma = rows.parameter(weight, 1, parameter_dtype(x, weight, bias), x);
    rows.in_parts([&](auto& in, auto& out, auto& rstd) { aclnnRmsNorm(in, gamma, eps, out, rstd); },
                  rows.of(x), rows.of(y), rows.column(stats, 0));
  } else {
    // aclnnLayerNorm rounds its statistics to the weight's dtype, whatever the dtype of their tensors.
    const bool fast = aclnnFastLayerNorm.is_usable() && rows.width <= kFastLayerNormMaxWidth;
    const ScalarType parameters = fast ? parameter_dtype(x, weight, bias) : at::kFloat;
    const View gamma = rows.parameter(weight, 1, parameters, x),
               beta = rows.parameter(bias, 0, parameters, x);
    const auto launch = [&](auto& in, auto& out, auto& mean, auto& rstd) {
      (fast ? aclnnFastLayerNorm : aclnnLayerNorm)(in, rows.width, gamma, beta, eps, out, mean, rstd);
    };
    rows.in_parts(launch, rows.of(x), rows.of(y), rows.column(stats, 1), rows.column(stats, 0));
  }
  return {cast(y, dtype), stats};
}

// No operator takes the output, so this finds an input that gives it and whose mean is 0.
Tensor centred_input(const Rows& rows, const Tensor& output, const Tensor& stats,
                     const OptionalTensor& weight, const OptionalTensor& bias) {
  Tensor normalized = rows.widened(output);
  if (bias) normalized = normalized - plain(*bias).flatten();
  if (weight) {
    const Tensor divisor = cast(*weight, at::kFloat).flatten();
    const Tensor smallest = filled(1, kSmallestDivisor, at::kFloat, output);
    normalized = normalized / at::where(divisor.abs() < kSmallestDivisor, smallest, divisor);
  }
  return normalized / stats[0].unsqueeze(1);
}

struct NormGradients {
  Tensor input, weight, bias;
};

NormGradients rms_norm_gradients(const Rows& rows, const Tensor& dy, const Tensor& x, const Tensor& stats,
                                 const OptionalTensor& weight, IntArrayRef shape) {
  if (!aclnnRmsNormGrad.is_usable()) {
    const Tensor rstd = stats[0].unsqueeze(1), normalized = rows.widened(x) * rstd, grad = rows.widened(dy);
    const Tensor scaled = weight ? grad * plain(*weight).flatten() : grad;
    const Tensor dx = (scaled - normalized * (scaled * normalized).mean(1, true)).mul_(rstd);
    return {dx.contiguous().view(dy.sizes()), (grad * normalized).sum(0).view(shape), {}};
  }
  const Tensor dx = empty(dy.sizes(), dy.scalar_type(), dy), dweight = empty(shape, at::kFloat, dy);
  const View gamma = rows.parameter(weight, 1, parameter_dtype(x, weight, {}), x);
  aclnnRmsNormGrad(rows.of(dy), rows.of(x), rows.column(stats, 0), gamma, rows.of(dx),
                   reshaped(dweight, rows.width));
  return {dx, dweight, {}};
}

NormGradients layer_norm_gradients(const Rows& rows, const Tensor& dy, const Tensor& x, const View& mean,
                                   const Tensor& stats, const OptionalTensor& weight,
                                   const OptionalTensor& bias, IntArrayRef shape,
                                   std::array<bool, 2> wanted) {
  const ScalarType parameters = parameter_dtype(x, weight, bias);
  const auto output = [&](bool asked) { return asked ? empty(shape, parameters, dy) : Tensor(); };
  const auto flat = [&](const Tensor& tensor) {
    return tensor.defined() ? reshaped(tensor, rows.width) : tensor;
  };
  const Tensor dx = empty(dy.sizes(), dy.scalar_type(), dy), dweight = output(wanted[0]),
               dbias = output(wanted[1]);
  aclnnLayerNormBackward(rows.of(dy), rows.of(x), rows.width, mean, rows.column(stats, 0),
                         rows.parameter(weight, 1, parameters, x), /*bias=*/Tensor(),
                         {true, wanted[0], wanted[1]}, rows.of(dx), flat(dweight), flat(dbias));
  return {dx, dweight, dbias};
}

std::tuple<Tensor, Tensor, Tensor> norm_backward(const Tensor& grad, const Tensor& saved,
                                                 const Tensor& given_stats, const OptionalTensor& weight,
                                                 const OptionalTensor& bias, IntArrayRef shape, bool rms,
                                                 bool saved_output, ScalarType input_dtype,
                                                 std::array<bool, 2> wanted) {
  const Rows rows(grad, shape);
  const Tensor stats = plain(given_stats);
  const Tensor x = saved_output ? centred_input(rows, saved, stats, weight, bias)
                                : cast(saved, shared_dtype(grad.scalar_type(), input_dtype));
  const Tensor dy = cast(grad, x.scalar_type());
  const auto mean = [&] {
    return saved_output ? rows.column(filled(rows.count, 0, at::kFloat, x).unsqueeze(0), 0)
                        : rows.column(stats, 1);
  };
  const NormGradients gradients =
      rms ? rms_norm_gradients(rows, dy, x, stats, weight, shape)
          : layer_norm_gradients(rows, dy, x, mean(), stats, weight, bias, shape, wanted);
  return {cast(gradients.input, input_dtype),
          wanted[0] ? cast(gradients.weight, weight->scalar_type()) : Tensor(),
          wanted[1] ? cast(gradients.bias, bias->scalar_type()) : Tensor()};
}

ADAPTER(norm);
ADAPTER(norm_backward);

}  // namespace
}  // namespace apex::ascend
