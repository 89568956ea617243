// Runs operations of ATB, the Ascend Transformer Boost library, through its C entry points.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "descriptors.h"

namespace apex::ascend::atb {

struct Context;
struct Operation;

// Null if libatb.so does not load, or lacks the symbol.
void* find(const char* name);

// Calls Atb<Name>GetWorkspaceSize, with these as its last arguments.
using Setup = std::function<int(uint64_t* workspace_bytes, Operation** operation, Context* context)>;

class EntryPoint {
 public:
  explicit EntryPoint(std::string name)
      : name_(std::move(name)),
        setup_(find((name_ + "GetWorkspaceSize").c_str())),
        launch_(find(name_.c_str())) {}

  bool is_installed() const { return setup_ && launch_; }
  void* setup() const { return setup_; }

  // An operation keeps the scalars that it was made with, so it serves later calls of the same `variant`
  // only.
  void run(std::shared_ptr<Descriptors> tensors, int variant, Setup setup) const;

 private:
  std::string name_;
  void *setup_, *launch_;
};

}  // namespace apex::ascend::atb
