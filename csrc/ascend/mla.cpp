// ATB's MlaPreprocess. apex/_backends/ascend/mla.py decides which calls come here.
#include <torch_npu/csrc/aten/common/from_blob.h>
#include <torch_npu/csrc/core/npu/NPUFormat.h>

#include "adapter.h"
#include "atb.h"

namespace apex::ascend {
namespace {

constexpr int64_t kMlaMaxTokens = 1024;
constexpr int kMlaPerTokenQuantisation = 1, kMlaFirstNzCacheMode = 2;

const atb::EntryPoint& mla_entry_point() {
  static const auto& entry_point = *new atb::EntryPoint("AtbMLAPreprocess");
  return entry_point;
}

bool _chip_runs_atb_mla() { return is_atlas_a2_or_a3(); }
bool _has_atb_mla() { return mla_entry_point().is_installed(); }

// ATB ignores strides. A FRACTAL_NZ tensor of one unpadded strip, which is what npu_format_cast makes of
// packed weights and caches, has its elements in the same order as a plain one.
bool _is_in_order(const Tensor& tensor) {
  if (!tensor.is_contiguous()) return false;
  if (!has_private_format(tensor)) return true;
  const auto stored = at_npu::native::get_npu_storage_sizes(tensor);
  return at_npu::native::get_npu_format(tensor) == kFormatNZ && stored.end()[-4] == 1 &&
         c10::multiply_integers(stored) == tensor.numel();
}

// Torch's ops are slow on views of a private format. Where the order is the same, this shares the memory of
// `tensor` without keeping it alive.
Tensor _in_plain_format(const Tensor& tensor) {
  if (!has_private_format(tensor) || !_is_in_order(tensor)) return plain(tensor);
  return at_npu::native::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.options());
}

View atb_operand(const OptionalTensor& tensor, int64_t format = kFormatND) {
  View view = !tensor || _is_in_order(*tensor) ? tensor : plain(*tensor).contiguous();
  view.format = format;
  return view;
}

View token_range(View view, int64_t first) {
  if (!view.tensor.defined()) return view;
  view.offset += first * (view.tensor.numel() / view.sizes[0]);
  view.sizes[0] = std::min(kMlaMaxTokens, view.sizes[0] - first);
  return view;
}

// ATB skips slot -1, and trusts every other.
Tensor guarded_slots(const Tensor& given, int64_t count) {
  const Tensor slots = plain(given);
  return slots.clamp(-1).masked_fill_(slots > std::min<int64_t>(count - 1, INT32_MAX), -1);
}

using MlaProjection = std::array<OptionalTensor, 7>;

// From the order of the Python side's Projection to ATB's.
std::array<View, 7> atb_operands(const MlaProjection& projection) {
  const auto& [gamma, beta, weight, descale, scale, offset, bias] = projection;
  return {atb_operand(gamma),
          atb_operand(beta),
          atb_operand(scale),
          atb_operand(offset),
          atb_operand(weight, kFormatNZ),
          atb_operand(descale),
          atb_operand(bias)};
}

template <class... Arguments>
int call_with(void* function, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

// The caches and the queries are written in place, so they must be in order.
void _atb_mla_preprocess(const Tensor& input, const MlaProjection& down, const MlaProjection& up,
                         const Tensor& gamma2, const Tensor& cos, const Tensor& sin, const Tensor& wuk,
                         const Tensor& cache, const OptionalTensor& rope_cache, const Tensor& slots,
                         const OptionalTensor& latent_scale, const OptionalTensor& query_scales,
                         uint8_t cache_mode, uint16_t quant_mode, const Tensor& query,
                         const OptionalTensor& rope_query) {
  const bool nz_cache = cache_mode >= kMlaFirstNzCacheMode;
  const auto cache_operand = [&](const OptionalTensor& tensor) {
    return atb_operand(tensor, nz_cache ? kFormatNZ : kFormatND);
  };
  // Per token, ATB's table of dtypes lists these as float16 even where its kernel reads them as bfloat16.
  const auto scale_operand = [&](const OptionalTensor& tensor) {
    const bool relabel = tensor && quant_mode == kMlaPerTokenQuantisation;
    return atb_operand(relabel ? plain(*tensor).view(at::kHalf) : tensor);
  };
  const auto projections = std::array{atb_operands(down), atb_operands(up)};
  const View x = atb_operand(input), gamma = atb_operand(gamma2), cosines = atb_operand(cos),
             sines = atb_operand(sin), absorber = atb_operand(wuk, wuk.dim() == 4 ? kFormatNZ : kFormatND),
             latents = cache_operand(cache), keys = cache_operand(rope_cache),
             safe_slots = atb_operand(guarded_slots(slots, cache.size(0) * cache.size(nz_cache ? 2 : 1))),
             latent_step = scale_operand(latent_scale), query_steps = scale_operand(query_scales);

  for (int64_t first = 0; first < input.size(0); first += kMlaMaxTokens) {
    const auto tensors = std::make_shared<Descriptors>();
    const auto all = [&](const View& view) { return tensors->add(view); };
    const auto part = [&](const View& view) { return tensors->add(token_range(view, first)); };
    const auto each = [&](const auto&... views) { return std::tuple(all(views)...); };
    // The epsilon and the sizes are those that the kernels compute with, whatever they are given.
    const std::tuple scalars(uint32_t{1536}, uint32_t{64}, uint32_t{64}, 1e-6f, uint32_t{2}, uint32_t{2},
                             true, true, true, cache_mode, quant_mode);
    const auto arguments = std::tuple_cat(
        std::tuple(part(x)), std::apply(each, projections[0]), std::apply(each, projections[1]),
        std::tuple(all(gamma), part(cosines), part(sines), all(absorber), all(latents), all(keys),
                   part(safe_slots), all(latent_step), all(query_steps)),
        scalars,
        std::tuple(part(atb_operand(query)), all(latents), part(atb_operand(rope_query)), all(keys)));
    // An operation also keeps the kernel that it chose for a dtype and a format.
    const int variant =
        ((cache_mode * 2 + quant_mode) * 2 + (input.dtype() == at::kHalf)) * 2 + (wuk.dim() == 4);
    mla_entry_point().run(tensors, variant, [arguments](auto... last) {
      return std::apply(
          [&](auto... first) { return call_with(mla_entry_point().setup(), first..., last...); }, arguments);
    });
  }
}

ADAPTER(_atb_mla_preprocess);
ADAPTER(_chip_runs_atb_mla);
ADAPTER(_has_atb_mla);
ADAPTER(_in_plain_format);
ADAPTER(_is_in_order);

}  // namespace
}  // namespace apex::ascend
