// Ordinary torch ops on `npu`. Those listed below keep torch_npu's kernels, and so reach the emulated aclnn.
// The rest run their CPU kernels on device memory, and count as one launch each.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#include <torch_npu/csrc/aten/NPUGeneratorImpl.h>
#include <torch_npu/csrc/core/npu/NPUFormat.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>

#include "runtime/control.h"
#include "runtime/device.h"
#include "runtime/host.h"
#include "runtime/types.h"

namespace cann {
namespace {

using c10::DispatchKey;

// A name without an overload stands for all of them.
constexpr std::string_view kKept =
    // Memory.
    " empty empty_like empty_strided new_empty new_empty_strided clone contiguous copy_ _copy_from"
    " _copy_from_and_resize _to_copy to resize_ resize_as_ set_ is_set_to record_stream is_pinned _pin_memory"
    " _local_scalar_dense _efficientzerotensor"
    // Layers, whose calls are compared with the adapters'.
    " native_layer_norm native_layer_norm_backward _softmax _softmax_backward_data mm addmm addmm_ bmm linear"
    " matmul matmul_backward gelu gelu_backward _amp_foreach_non_finite_check_and_unscale_ _foreach_copy_"
    " _fused_adamw_ _foreach_norm linalg_vector_norm"
    // Building blocks.
    " add add_ sub sub_ mul mul_ div.Tensor div.Scalar div.out div_.Tensor div_.Scalar abs neg sin cos exp"
    " sqrt rsqrt reciprocal tanh fill_ zero_ masked_fill_.Scalar where.self eq ne lt le gt ge logical_not"
    " logical_and logical_or maximum minimum addcmul addcdiv triu tril cat index_select searchsorted.Tensor"
    " clamp arange sum mean amax ";

bool is_listed(std::string_view list, const std::string& name) {
  return list.find(" " + name + " ") != list.npos;
}

std::string short_name(const c10::OperatorHandle& op) {
  return op.operator_name().name.substr(strlen("aten::"));
}

void wait_for_queue(c10::Device device) { c10_npu::getCurrentNPUStream(device.index()).stream(); }

// A CPU tensor over the same memory. It can grow, as an `out=` argument may have to.
at::Tensor on_host(const at::Tensor& tensor) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       at::DataPtr(backing(tensor.storage().data()), at::kCPU), c10::GetAllocator(at::kCPU),
                       true);
  auto host = at::empty({0}, tensor.options().device(at::kCPU));
  return host.set_(storage, tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

void upload(const at::Tensor& to, const at::Tensor& from) {
  wait_for_queue(to.device());  // the allocator may have reused memory that a queued launch still needs
  on_host(to).copy_(from);
}

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, Function function) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(function(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index)
    list.set(index, map_tensors(list.get(index), function));
  return list;
}

// Lends the CPU's generator to one call, seeded from a device's, so that only the device's advances.
class LentGenerator {
 public:
  explicit LentGenerator(at::Generator source) {
    const uint64_t offset = source.get_offset();
    source.set_offset(offset + 4);
    host_.set_current_seed(source.current_seed() + offset * 0x9E3779B97F4A7C15);
  }
  ~LentGenerator() { host_.set_state(saved_); }

 private:
  at::Generator host_ = at::detail::getDefaultCPUGenerator();
  const at::Tensor saved_ = host_.get_state();
};

c10::Device device_of_call(c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::Device> found;
  for (const auto& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().is_privateuseone()) found = argument.toDevice();
    map_tensors(argument, [&](const at::Tensor& tensor) {
      if (!found && tensor.is_privateuseone()) found = tensor.device();
      return tensor;
    });
  }
  return found && found->has_index() ? *found : c10_npu::getCurrentNPUStream().device();
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const PlainDispatch plain;
  const auto& schema = op.schema();
  const std::string name = short_name(op);
  const auto given = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = device_of_call(given);
  const c10::DeviceGuard guard(device);

  struct Written {
    at::Tensor tensor, host;
    const void* address;
  };
  std::vector<Written> written;
  torch::jit::Stack host_stack;
  at::Generator generator = at_npu::detail::getDefaultNPUGenerator(device.index());
  const bool indexing = is_listed(" index index_put index_put_ _index_put_impl_ _unsafe_index ", name);
  // On a device these wait for a value that decides what the host does next.
  bool syncs =
      !indexing && (op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output));
  for (size_t index = 0; index < given.size(); ++index) {
    const auto& parameter = schema.arguments()[index];
    const bool is_written = parameter.alias_info() && parameter.alias_info()->isWrite();
    c10::IValue value = map_tensors(given[index], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.device() == device || (tensor.is_cpu() && (tensor.dim() == 0 || indexing)),
                  "Expected all tensors to be on the same device, but ", name, " got ", device, " and ",
                  tensor.device());
      syncs |= indexing && parameter.name() == "indices" && tensor.scalar_type() == at::kBool;
      if (tensor.is_cpu()) return tensor;
      const bool is_private = is_private_format(at_npu::native::get_npu_format(tensor));
      at::Tensor host = is_private ? on_host(at_npu::native::npu_format_cast(tensor, kND)) : on_host(tensor);
      if (is_private) wait_for_queue(device), host = host.clone();
      if (is_written) written.push_back({tensor, host, is_private ? nullptr : host.data_ptr()});
      return host;
    });
    if (value.isDevice()) value = c10::Device(at::kCPU);
    if (value.isGenerator()) generator = std::exchange(value, {}).toGenerator();
    host_stack.push_back(value);
  }

  wait_for_queue(device);
  log_event("launch", "aten::" + name);
  if (syncs) log_event("sync", "aten::" + name);
  std::optional<LentGenerator> lent;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) lent.emplace(generator);
  op.callBoxed(host_stack);

  for (const auto& [tensor, host, address] : written) {
    if (host.data_ptr() == address && host.sizes() == tensor.sizes()) continue;
    const at::Tensor result = host.clone(at::MemoryFormat::Contiguous);
    tensor.resize_(result.sizes()).copy_(result);
  }
  for (size_t index = 0; index < host_stack.size(); ++index) {
    const auto* alias = schema.returns()[index].alias_info();
    const auto same_alias = [&](const c10::Argument& parameter) {
      return parameter.alias_info() && *parameter.alias_info() == *alias;
    };
    if (alias) {
      stack->push_back(
          given.at(std::ranges::find_if(schema.arguments(), same_alias) - schema.arguments().begin()));
      continue;
    }
    stack->push_back(map_tensors(host_stack[index], [&](const at::Tensor& host) {
      const at::Tensor result = at::empty(host.sizes(), host.options().device(device));
      upload(result, host);
      return result;
    }));
  }
}

void decompose(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

bool is_kept(const c10::OperatorHandle& op) {
  const std::string name = short_name(op);
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  };
  return is_listed(kKept, name) || is_listed(kKept, name + "." + op.operator_name().overload_name) ||
         op.hasTag(at::Tag::inplace_view) || std::ranges::any_of(op.schema().returns(), is_view);
}

struct SilentWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

[[gnu::constructor]] void reroute() {
  SilentWarnings silent;  // about overriding kernels
  const c10::WarningUtils::WarningHandlerGuard guard(&silent);
  auto& dispatcher = c10::Dispatcher::singleton();
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!name.name.starts_with("aten::") || !op || is_kept(*op)) continue;
    const std::string full_name = c10::toString(name);
    const auto replace = [&](DispatchKey key, torch::CppFunction kernel) {
      library.impl(full_name.c_str(), torch::dispatch(key, std::move(kernel)));
    };
    const bool has_kernel = op->hasKernelForDispatchKey(DispatchKey::PrivateUse1);
    if (op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
        !op->hasKernelForDispatchKey(DispatchKey::CPU)) {
      if (has_kernel || op->hasKernelForDispatchKey(DispatchKey::AutogradPrivateUse1))
        for (auto key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1})
          replace(key, torch::CppFunction::makeFromBoxedFunction<&decompose>());
    } else if (has_kernel && op->hasComputedKernelForDispatchKey(DispatchKey::CPU)) {
      replace(DispatchKey::PrivateUse1, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}

}  // namespace
}  // namespace cann
