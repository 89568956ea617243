// The two-phase call, and every check that is the same for all operators.
#pragma once

#include <functional>
#include <typeinfo>

#include "runtime/control.h"
#include "runtime/descriptors.h"

struct aclOpExecutor;

namespace cann {

constexpr int kNullPointer = 161001, kInvalid = 161002, kRuntimeError = 361001, kInner = 561000,
              kTiling = 561002, kInnerNull = 561103;

// What phase two does. Empty when there is nothing to do.
using Kernel = std::function<void()>;

// One C argument, with its type erased.
struct Argument {
  template <class Type>
  Argument(const Type* pointer) : descriptor(pointer), type(&typeid(Type)), null(!pointer) {}
  Argument(char* text) : Argument(static_cast<const char*>(text)) {}
  Argument(const char* text) : null(!text), text(text) {}
  Argument(bool value) : text(value ? "true" : "false"), quoted(false) {}
  Argument(std::floating_point auto value) : real(value), is_real(true) {}
  Argument(std::integral auto value) : integer(value) {}
  Argument(aclDataType value) : integer(value) {}
  std::string json() const;

  const Descriptor* descriptor = nullptr;
  const std::type_info* type = nullptr;
  bool null = false;
  const char* text = nullptr;
  bool quoted = true;
  int64_t integer = 0;
  double real = 0;
  bool is_real = false;
};
using Arguments = std::vector<Argument>;

struct Parameter {
  std::string name;
  bool nullable;
  bool output;  // written and never read
};

struct Signature {
  // `declaration` is the C parameter list.
  Signature(std::string name, const std::string& declaration);
  std::string name;
  std::vector<Parameter> parameters;
};

// Logs phase one, and returns the fields that tie its launch to it.
std::string log_plan(const Signature& signature, const Arguments& arguments, int status);
// Checks the stream and the workspace, poisons the workspace and logs the launch.
void begin_launch(const std::string& name, const std::string& plan, void* workspace, uint64_t given,
                  uint64_t needed, void* stream);
uint64_t workspace_bytes(uint64_t usual);

struct Operator : Signature {
  Operator(const char* library, const char* name, const char* declaration, void* plan, void* launch);
  int plan(const Arguments& arguments, const std::function<Kernel()>& check, uint64_t* workspace_size,
           aclOpExecutor** executor) const;
  int launch(void* workspace, uint64_t workspace_size, aclOpExecutor* executor, void* stream) const;
  std::string library;
};

// The parameter through which the call being planned or launched on this thread got a descriptor.
std::string name_of(const Descriptor* descriptor);

}  // namespace cann
