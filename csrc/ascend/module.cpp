#include "adapter.h"

PYBIND11_MODULE(APEX_MODULE_NAME, module) {
  module.def("_set_operator_libraries", apex::ascend::set_operator_libraries);
  for (const auto bind : apex::ascend::Binding::all) bind(module);
}
