// Calls aclnn operators. Declare one as its header does, less the last two parameters, and call it:
//
//   ACLNN(Abs, const aclTensor* self, aclTensor* out);
//   aclnnAbs(x, y);
#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <mutex>

#include "descriptors.h"

struct aclOpExecutor;

#define ACLNN(Name, ...) inline const ::apex::ascend::Operator<void(__VA_ARGS__)> aclnn##Name("aclnn" #Name)

namespace apex::ascend {

using aclDataType = DataType;

// What one call holds from its planning to its launch.
struct Plan : Descriptors {
  ~Plan();
  aclOpExecutor* executor = nullptr;
};

// An operator, whatever its parameters.
class Launcher {
 public:
  explicit Launcher(std::string name) : name_(std::move(name)), planner_name_(name_ + "GetWorkspaceSize") {}

  bool is_installed() const;

  // For operators that an adapter can do without: whether this CANN has it, and this chip is known to.
  bool is_usable() const;

  // The address of aclnn<Name>GetWorkspaceSize. Raises if the operator is not installed.
  void* planner() const;

  // Runs phase one, which is `call_planner`, on this thread, and enqueues phase two.
  void run(std::shared_ptr<Plan> plan, c10::function_ref<int(uint64_t*, aclOpExecutor**)> call_planner) const;

 private:
  std::string name_, planner_name_;
  mutable std::once_flag searched_;
  mutable void *planner_ = nullptr, *launch_ = nullptr;
};

// What a caller passes for a C parameter. Numbers and strings go as they are.
template <class Parameter>
struct Argument {
  using Type = Parameter;
  static Parameter convert(Descriptors&, Parameter value) { return value; }
};

template <class Given>
struct DescribedArgument {
  using Type = const Given&;
  static auto* convert(Descriptors& descriptors, Type value) { return descriptors.add(value); }
};

// clang-format off
template <class T> struct Argument<const T*> : Argument<T*> {};
template <> struct Argument<aclTensor*> : DescribedArgument<View> {};
template <> struct Argument<aclTensorList*> : DescribedArgument<at::TensorList> {};
template <> struct Argument<aclScalar*> : DescribedArgument<at::Scalar> {};
template <> struct Argument<aclScalarList*> : DescribedArgument<at::ArrayRef<at::Scalar>> {};
template <> struct Argument<aclIntArray*> : DescribedArgument<IntArrayRef> {};
template <> struct Argument<aclFloatArray*> : DescribedArgument<at::ArrayRef<float>> {};
template <> struct Argument<aclBoolArray*> : DescribedArgument<at::ArrayRef<bool>> {};
// clang-format on

template <>
struct Argument<char*> {
  using Type = const char*;
  static char* convert(Descriptors&, const char* text) { return const_cast<char*>(text); }
};

template <class Signature>
struct Operator;

template <class... Parameters>
struct Operator<void(Parameters...)> : Launcher {
  using Launcher::Launcher;

  void operator()(typename Argument<Parameters>::Type... arguments) const {
    const auto plan_call = reinterpret_cast<int (*)(Parameters..., uint64_t*, aclOpExecutor**)>(planner());
    const auto plan = std::make_shared<Plan>();
    [&](Parameters... values) {
      run(plan,
          [&](uint64_t* bytes, aclOpExecutor** executor) { return plan_call(values..., bytes, executor); });
    }(Argument<Parameters>::convert(*plan, arguments)...);
  }
};

}  // namespace apex::ascend
