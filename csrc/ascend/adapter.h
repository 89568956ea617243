// All that an adapter needs. Every .cpp file in this folder is built, as part of one translation unit, and
// `ADAPTER(name);` makes the function `name` one of apex._backends.ascend.
//
// An adapter runs without the GIL and below autograd. It may mix aclnn operators with ATen ops, which
// torch_npu turns into aclnn calls in the same queue.
#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "installation.h"
#include "launcher.h"
#include "stream.h"
#include "tensors.h"

#define ADAPTER(name) \
  const ::apex::ascend::Binding name##_binding([](pybind11::module_& module) { define(module, #name, name); })

namespace apex::ascend {

// Adds to the Python module when it is imported.
struct Binding {
  using Bind = void (*)(pybind11::module_&);
  explicit Binding(Bind bind) { all.push_back(bind); }
  static inline std::vector<Bind> all;
};

template <class Result, class... Parameters>
void define(pybind11::module_& module, const char* name, Result (*adapter)(Parameters...)) {
  module.def(name, [adapter](Parameters... arguments) -> Result {
    HANDLE_TH_ERRORS
    const pybind11::gil_scoped_release no_gil;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return adapter(std::forward<Parameters>(arguments)...);
    END_HANDLE_TH_ERRORS_PYBIND
  });
}

}  // namespace apex::ascend
