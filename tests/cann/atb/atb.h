// The part of ATB's C++ interface that callers of its C entry points meet.
#pragma once

#include <functional>
#include <string>

#include "runtime/control.h"
#include "runtime/device.h"

namespace atb {

enum Status : int {
  kInvalidParam = 1,
  kRuntimeFailure = 4,
  kInvalidTensorDim = 8,
  kInvalidTensorSize = 9,
  kNullRunner = 10,
  kIniMismatch = 13,
  kInvalidDimNum = 16,
  kInvalidOperationAddress = 24,
};

// The virtual functions are in ATB's order, since callers reach them by their place in the vtable.
struct Context {
  Context() { ++cann::cann_shared.atb_contexts; }
  virtual ~Context() { --cann::cann_shared.atb_contexts; }
  virtual int SetExecuteStream(void* chosen) { return stream = chosen, 0; }
  virtual void* GetExecuteStream() const { return stream; }

  void* stream = nullptr;
  const int device = cann::current_device();  // where its tiling buffers are
};

struct Operation {
  Operation(int cache_mode, int quant_mode) : cache_mode(cache_mode), quant_mode(quant_mode) {
    ++cann::cann_shared.atb_operations;
  }
  virtual ~Operation() { --cann::cann_shared.atb_operations; }

  const int cache_mode, quant_mode;
  // Bound by the last setup that succeeded.
  const Context* context = nullptr;
  std::function<void()> kernel;
  uint64_t workspace_size = 0;
  std::string plan;
};

}  // namespace atb
