#include "stream.h"

#include <ATen/ATen.h>
#include <torch_npu/csrc/core/npu/NPUCachingAllocator.h>
#include <torch_npu/csrc/core/npu/NPUFunctions.h>
#include <torch_npu/csrc/core/npu/NPUGraphsUtils.h>
#include <torch_npu/csrc/core/npu/NPUStream.h>
#include <torch_npu/csrc/framework/OpCommand.h>

#include "installation.h"

// Null in the releases of torch_npu that have no torch.npu.set_stream_limit.
namespace c10_npu {
[[gnu::weak]] C10_NPU_API bool check_enqueue_need_use(aclrtStream stream);
[[gnu::weak]] C10_NPU_API bool check_dequeue_need_use(aclrtStream stream);
}  // namespace c10_npu

namespace apex::ascend {
namespace {

// CANN plans and launches for as many cores as the thread's last stream may use.
void follow_core_limit(bool (*stream_changed)(aclrtStream), void* stream) {
  if (!stream_changed || !stream_changed(stream)) return;
  static const auto use = require_runtime_symbol<int(void*)>("aclrtUseStreamResInCurrentThread");
  check_status(use(stream), "aclrtUseStreamResInCurrentThread");
}

// CANN picks its kernels by an option that torch_npu updates only when it next runs an op itself. Setting it
// here would leave torch_npu's own record of it stale.
void switch_on_determinism(const c10_npu::NPUStream& stream) {
  static const auto get = require_runtime_symbol<int(int, int64_t*)>("aclrtGetSysParamOpt");
  int64_t level = 0;
  if (get(ACL_OPT_DETERMINISTIC, &level) == 0 && level > 0) return;
  at::empty({1}, at::TensorOptions(at::kFloat).device(stream.device())).zero_();
  stream.stream();  // waits for the host's queue, not for the device
}

}  // namespace

CurrentStream::CurrentStream(c10::Device device) : guard_(device) {
  // The guard leaves a new thread without a context if the device is its default.
  check_status(c10_npu::SetDevice(device.index()), "aclrtSetDevice");
  const c10_npu::NPUStream stream = c10_npu::getCurrentNPUStream(device.index());
  handle_ = stream.stream(/*need_empty=*/false);
  follow_core_limit(c10_npu::check_enqueue_need_use, handle_);
  if (at::globalContext().deterministicAlgorithms()) switch_on_determinism(stream);
}

bool CurrentStream::is_capturing() const {
  return c10_npu::currentStreamCaptureStatusMayInitCtx() != c10_npu::CaptureStatus::None;
}

c10::DataPtr CurrentStream::workspace(uint64_t bytes) const {
  return bytes ? c10_npu::NPUCachingAllocator::get()->allocate(bytes) : c10::DataPtr();
}

void CurrentStream::push(const std::string& name, const std::function<int()>& task) {
  at_npu::native::OpCommand::RunOpApiV2(name, task);
}

void CurrentStream::prepare_queue_thread(void* stream) {
  follow_core_limit(c10_npu::check_dequeue_need_use, stream);
}

void check_status(int status, const std::string& function) {
  if (status == 0) return;
  static const auto recent_error = require_runtime_symbol<const char*()>("aclGetRecentErrMsg");
  const char* message = recent_error();
  TORCH_CHECK(false, function, " failed with status ", status, message ? ": " : "", message ? message : "");
}

}  // namespace apex::ascend
