#include "runtime/call.h"

#include <unistd.h>

#include <memory>
#include <mutex>
#include <sstream>
#include <unordered_set>

#include "runtime/device.h"

struct aclOpExecutor {
  const cann::Operator* op;
  cann::Arguments arguments;
  std::vector<std::pair<const void*, uint64_t>> serials;
  cann::Kernel kernel;
  uint64_t workspace_size;
  std::string plan;
};

namespace cann {
namespace {

constexpr int64_t kMaxRank = 8;

std::mutex& executors_mutex = *new std::mutex;
auto& executors = *new std::unordered_set<const aclOpExecutor*>;
std::string& catalogue = *new std::string;
thread_local const aclOpExecutor* current;

std::unique_ptr<aclOpExecutor> take(aclOpExecutor* executor) {
  if (!executor) throw Error{kNullPointer, "the executor is null"};
  std::lock_guard lock(executors_mutex);
  if (!executors.erase(executor)) throw Error{kInner, "the executor is gone: each plan allows one launch"};
  --cann_shared.executors;
  return std::unique_ptr<aclOpExecutor>(executor);
}

void check_tensor(const aclTensor& tensor, const std::string& name) {
  if (tensor.rank() > kMaxRank) throw Error{kInvalid, name + " has more than 8 dimensions"};
  if (tensor.empty()) return;
  if (tensor.offset < 0 || std::ranges::any_of(tensor.strides, [](int64_t stride) { return stride < 0; }))
    throw Error{kInvalid, name + " has a negative offset or stride"};
  const int64_t bytes = element_type(tensor.dtype).bytes;
  if (tensor.offset * bytes + tensor.span_bytes() > product(tensor.storage_shape) * bytes)
    throw Error{kInvalid, name + " reaches beyond its storage shape " + to_json(tensor.storage_shape)};
  if (reinterpret_cast<uintptr_t>(tensor.storage) % 32)
    throw Error{kInvalid, name + " has an unaligned storage address; a view's start belongs in its offset"};
}

void check_arguments(aclOpExecutor& call) {
  for (size_t index = 0; index < call.arguments.size(); ++index) {
    const Argument& argument = call.arguments[index];
    const Parameter& parameter = call.op->parameters[index];
    if (argument.null && !parameter.nullable) throw Error{kNullPointer, parameter.name + " must not be null"};
    if (!argument.descriptor) continue;
    const auto remember = [&](const Descriptor* descriptor, const std::type_info& type) {
      const uint64_t serial = serial_of(descriptor);
      if (!serial || typeid(*descriptor) != type)
        throw Error{kInner, parameter.name + " is not a live descriptor of the declared type"};
      call.serials.emplace_back(descriptor, serial);
    };
    remember(argument.descriptor, *argument.type);
    for (const aclTensor* tensor : argument.descriptor->tensors()) {
      if (!tensor) throw Error{kNullPointer, parameter.name + " has a null member"};
      remember(tensor, typeid(aclTensor));
      check_tensor(*tensor, parameter.name);
    }
  }
}

// Outputs that share memory with an input are left alone: the kernel reads them first.
void check_memory_and_poison_outputs(const aclOpExecutor& call) {
  std::vector<const aclTensor*> inputs, outputs;
  for (size_t index = 0; index < call.arguments.size(); ++index) {
    if (!call.arguments[index].descriptor) continue;
    for (const aclTensor* tensor : call.arguments[index].descriptor->tensors()) {
      if (tensor->empty()) continue;
      check_device_memory(call.op->parameters[index].name, tensor->data(), tensor->span_bytes());
      (call.op->parameters[index].output ? outputs : inputs).push_back(tensor);
    }
  }
  for (const aclTensor* output : outputs) {
    const auto overlaps = [&](const aclTensor* input) {
      return input->data() < output->data() + output->span_bytes() &&
             output->data() < input->data() + input->span_bytes();
    };
    if (output->contiguous() && std::ranges::none_of(inputs, overlaps))
      memset(output->data(), kPoison, output->span_bytes());
  }
}

}  // namespace

std::string Argument::json() const {
  if (null) return "null";
  if (descriptor) return serial_of(descriptor) ? descriptor->json() : "\"destroyed\"";
  if (text) return quoted ? "\"" + std::string(text) + "\"" : text;
  return is_real ? to_json(real) : std::to_string(integer);
}

// The vendor marks outputs by type or by name: `aclTensor* y` or `const aclTensor* yOut`, but `aclTensor*
// selfRef`.
Signature::Signature(std::string name, const std::string& declaration) : name(std::move(name)) {
  std::istringstream list(declaration);
  for (std::string item; std::getline(list, item, ',');) {
    const std::string word = item.substr(item.find_last_of(" *") + 1);
    const bool mutable_type = item.find("const ") == std::string::npos;
    const bool named_output = word == "out" || (word.ends_with("Out") && word != "gradOut");
    parameters.push_back({word, item.find("NULLABLE ") != std::string::npos,
                          (mutable_type || named_output) && !word.ends_with("Ref")});
  }
}

std::string log_plan(const Signature& signature, const Arguments& arguments, int status) {
  if (!cann_shared.tracing) return "";
  static std::atomic<int64_t> plans;
  const std::string plan = ",\"plan\":" + std::to_string(++plans);
  std::string listed;
  for (size_t index = 0; index < arguments.size(); ++index)
    listed += (index ? ",\"" : "\"") + signature.parameters[index].name + "\":" + arguments[index].json();
  log_event("plan", signature.name,
            plan + ",\"status\":" + std::to_string(status) + ",\"args\":{" + listed + "}");
  return plan;
}

uint64_t workspace_bytes(uint64_t usual) {
  return cann_shared.workspace_bytes ? cann_shared.workspace_bytes.load() : usual;
}

void begin_launch(const std::string& name, const std::string& plan, void* workspace, uint64_t given,
                  uint64_t needed, void* stream) {
  if (cann_shared.launch_delay_us) usleep(cann_shared.launch_delay_us);
  throw_injected_fault(name);
  check_stream(stream);
  if (needed && !workspace) throw Error{kNullPointer, "the workspace is null"};
  if (given < needed) throw Error{kInvalid, "the workspace is smaller than phase one asked for"};
  if (needed && !cann_shared.skip_kernels) {
    check_device_memory("the workspace", workspace, needed);
    memset(backing(workspace), kPoison, needed);
  }
  if (cann_shared.tracing)
    log_event("launch", name,
              plan + ",\"device\":" + std::to_string(current_device()) +
                  ",\"stream\":" + std::to_string(reinterpret_cast<uintptr_t>(stream)) +
                  ",\"deterministic\":" + (deterministic() ? "true" : "false"));
}

Operator::Operator(const char* library, const char* name, const char* declaration, void* plan, void* launch)
    : Signature(std::string("aclnn") + name, declaration), library(library) {
  define_entry_point(this->name + "GetWorkspaceSize", plan);
  define_entry_point(this->name, launch);
  catalogue += this->library + " " + name + " " + declaration + "\n";
}

int Operator::plan(const Arguments& arguments, const std::function<Kernel()>& check, uint64_t* workspace_size,
                   aclOpExecutor** executor) const {
  // Element-wise operators often need no workspace and fused ones always do, so callers meet both cases.
  auto call = std::make_unique<aclOpExecutor>(this, arguments);
  call->workspace_size = workspace_bytes(library == "math" ? 0 : 4096);
  current = call.get();
  const std::string function = name + "GetWorkspaceSize";
  const int status = guarded(function, [&] {
    throw_injected_fault(function);
    if (!workspace_size || !executor)
      throw Error{kNullPointer, "workspaceSize and executor must not be null"};
    if (cann_shared.skip_kernels) return;
    check_arguments(*call);
    try {
      call->kernel = check();
    } catch (const std::exception& error) {  // ATen's, which must not leave a C function
      throw Error{kInvalid, error.what()};
    }
  });
  call->plan = log_plan(*this, arguments, status);
  if (status) return status;
  *workspace_size = call->workspace_size;
  std::lock_guard lock(executors_mutex);
  executors.insert(*executor = call.release());
  ++cann_shared.executors;
  return 0;
}

int Operator::launch(void* workspace, uint64_t workspace_size, aclOpExecutor* executor, void* stream) const {
  return guarded(name, [&] {
    const auto call = take(executor);
    if (call->op != this) throw Error{kInner, "the executor was planned for " + call->op->name};
    for (auto [descriptor, serial] : call->serials)
      if (serial_of(descriptor) != serial)
        throw Error{kInner, "a descriptor was destroyed before the launch"};
    begin_launch(name, call->plan, workspace, workspace_size, call->workspace_size, stream);
    if (call->serials.empty()) return;  // planned while kernels were skipped
    current = call.get();
    check_memory_and_poison_outputs(*call);
    if (call->kernel) call->kernel();
  });
}

std::string name_of(const Descriptor* descriptor) {
  for (size_t index = 0; index < current->arguments.size(); ++index) {
    const Descriptor* argument = current->arguments[index].descriptor;
    const std::string& name = current->op->parameters[index].name;
    if (argument == descriptor) return name;
    if (argument && std::ranges::count(argument->tensors(), descriptor)) return "a member of " + name;
  }
  return "a tensor";
}

extern "C" {

int aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  return guarded("aclDestroyAclOpExecutor", [&] { take(executor); });
}

// A line per operator: its library, name and parameters.
const char* cann_operators() { return catalogue.c_str(); }
}

}  // namespace cann
