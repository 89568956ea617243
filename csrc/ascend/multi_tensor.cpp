// Operators on lists of tensors, for apex/_backends/ascend/multi_tensor.py. The tensors are dense and in no
// private format, and those at one index share a memory order, so each is passed as one dimension.
#include "adapter.h"

namespace apex::ascend::multi_tensor {
namespace {

ACLNN(ApplyAdamWV2, aclTensor* varRef, aclTensor* mRef, aclTensor* vRef, aclTensor* maxGradNormOptionalRef,
      const aclTensor* grad, const aclTensor* step, float lr, float beta1, float beta2, float weightDecay,
      float eps, bool amsgrad, bool maximize);
ACLNN(ForeachNonFiniteCheckAndUnscale, const aclTensorList* scaledGrads, const aclTensor* foundInf,
      const aclTensor* invScale);
ACLNN(ForeachNorm, const aclTensorList* x, const aclScalar* scalar, const aclTensorList* out);
ACLNN(LinalgVectorNorm, const aclTensor* self, const aclScalar* ord, const aclIntArray* dims, bool keepDims,
      aclDataType dtype, aclTensor* out);

using Tensors = std::vector<Tensor>;

// The lengths of list that torch_npu sends, which every CANN release takes.
constexpr size_t kNormsPerCall = 24, kScaledPerCall = 48;
// Before CANN 9.1, ForeachNorm overruns its buffer of partial sums if a core gets 21 MB of one tensor.
constexpr int64_t kLongestInForeachNorm = 1 << 22;

Tensor flat(const Tensor& tensor) {
  return tensor.dim() == 1 && tensor.stride(0) == 1 ? tensor : tensor.as_strided({tensor.numel()}, {1});
}

// Flat, and without the empty ones, which some operators refuse.
Tensors flat(const Tensors& tensors) {
  Tensors flats;
  for (const Tensor& tensor : tensors)
    if (tensor.numel()) flats.push_back(flat(tensor));
  return flats;
}

at::TensorList part(const Tensors& tensors, size_t begin, size_t longest) {
  return at::TensorList(tensors).slice(begin, std::min(longest, tensors.size() - begin));
}

Tensor scalar(double value, ScalarType dtype, const Tensor& beside) {
  return empty({1}, dtype, beside).fill_(value);
}

bool _has_list_operators() {
  return aclnnApplyAdamWV2.is_usable() && aclnnForeachNonFiniteCheckAndUnscale.is_usable() &&
         aclnnForeachNorm.is_usable() && aclnnLinalgVectorNorm.is_usable();
}

bool _any_has_private_format(const Tensors& tensors) {
  return std::ranges::any_of(tensors, has_private_format);
}

// The tensors one after another, in their own dtype.
Tensor _pack(const Tensors& tensors) { return at::cat(flat(tensors)); }

void _unpack(const Tensor& pack, const Tensors& tensors) {
  const Tensors targets = flat(tensors);
  std::vector<int64_t> sizes;
  for (const Tensor& target : targets) sizes.push_back(target.numel());
  at::_foreach_copy_(targets, pack.split_with_sizes(sizes));
}

// A float32 tensor of shape [1] for each.
Tensors _l2norms(const Tensors& tensors) {
  Tensors norms, inputs, outputs;
  for (const Tensor& tensor : tensors) {
    if (!tensor.numel()) {
      norms.push_back(filled(1, 0, at::kFloat, tensor));
      continue;
    }
    const Tensor& norm = norms.emplace_back(empty({1}, at::kFloat, tensor));
    // ForeachNorm would round a 16-bit tensor's norm to 16 bits, or overflow.
    if (tensor.scalar_type() != at::kFloat || tensor.numel() > kLongestInForeachNorm) {
      aclnnLinalgVectorNorm(flat(tensor), 2.0, {0}, true, data_type(at::kFloat), norm);
    } else {
      inputs.push_back(flat(tensor));
      outputs.push_back(norm);
    }
  }
  for (size_t i = 0; i < inputs.size(); i += kNormsPerCall)
    aclnnForeachNorm(part(inputs, i, kNormsPerCall), 2.0, part(outputs, i, kNormsPerCall));
  return norms;
}

void _scale(const Tensors& inputs, const Tensors& outputs, const OptionalTensor& overflow,
            const OptionalTensor& device_factor, double factor) {
  const Tensor& first = inputs[0];
  const Tensor found_inf = scalar(0, at::kFloat, first);
  const Tensor multiplier =
      device_factor ? flat(cast(*device_factor, at::kFloat)) : scalar(factor, at::kFloat, first);
  const Tensors from = flat(inputs), to = flat(outputs);

  // The operator works in place, so the inputs first move to where they lose nothing.
  if (outputs[0].scalar_type() == first.scalar_type() || outputs[0].scalar_type() == at::kFloat) {
    Tensors sources, targets;
    for (size_t i = 0; i < to.size(); ++i) {
      if (to[i].data_ptr() == from[i].data_ptr()) continue;
      sources.push_back(from[i]);
      targets.push_back(to[i]);
    }
    if (!targets.empty()) at::_foreach_copy_(targets, sources);
    for (size_t i = 0; i < to.size(); i += kScaledPerCall)
      aclnnForeachNonFiniteCheckAndUnscale(part(to, i, kScaledPerCall), found_inf, multiplier);
  } else {
    for (size_t i = 0; i < to.size(); ++i) {
      const Tensor wide = empty(from[i].sizes(), at::kFloat, first).copy_(from[i]);
      aclnnForeachNonFiniteCheckAndUnscale(wide, found_inf, multiplier);
      to[i].copy_(wide);
    }
  }
  if (overflow) flat(*overflow).masked_fill_(found_inf != 0, 1);
}

// AdamW with bias correction. `l2_decay` times the parameter joins the gradient first.
void _adamw(const Tensors& grads, const Tensors& params, const Tensors& exp_avgs, const Tensors& exp_avg_sqs,
            const Tensors& copies, const Tensors& unscaled_grads, const OptionalTensor& inv_scale,
            int64_t step, double lr, double beta1, double beta2, double eps, double l2_decay, double decay) {
  const Tensor steps_before = scalar(step - 1, at::kLong, params[0]);  // the kernel adds 1
  for (size_t i = 0; i < params.size(); ++i) {
    if (!params[i].numel()) continue;
    const Tensor param = flat(params[i]);
    Tensor grad = flat(grads[i]);
    if (inv_scale) grad = cast(grad, at::kFloat) * flat(cast(*inv_scale, at::kFloat));
    if (!unscaled_grads.empty()) flat(unscaled_grads[i]).copy_(grad);
    if (l2_decay != 0) grad = at::add(cast(grad, at::kFloat), cast(param, at::kFloat), l2_decay);
    aclnnApplyAdamWV2(param, flat(exp_avgs[i]), flat(exp_avg_sqs[i]), Tensor(), grad, steps_before, lr, beta1,
                      beta2, decay, eps, false, false);
    if (!copies.empty()) flat(copies[i]).copy_(param);
  }
}

ADAPTER(_adamw);
ADAPTER(_any_has_private_format);
ADAPTER(_has_list_operators);
ADAPTER(_l2norms);
ADAPTER(_pack);
ADAPTER(_scale);
ADAPTER(_unpack);

}  // namespace
}  // namespace apex::ascend::multi_tensor
