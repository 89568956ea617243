// The launcher for apex.npu, which learns an operator's parameters at run time and calls phase one by ctypes.
#include "adapter.h"

namespace apex::ascend {
namespace {

template <class Value>
Value from_python(pybind11::handle value) {
  return value.cast<Value>();
}

template <>
at::Scalar from_python(pybind11::handle value) {
  if (PyBool_Check(value.ptr())) return value.cast<bool>();
  if (PyLong_Check(value.ptr())) return value.cast<int64_t>();
  if (PyFloat_Check(value.ptr())) return value.cast<double>();
  return value.cast<c10::complex<double>>();
}

template <class Value>
void* describe_array(Descriptors& descriptors, pybind11::handle values) {
  c10::SmallVector<Value> array;  // a std::vector<bool> would be packed
  for (const pybind11::handle value : values) array.push_back(from_python<Value>(value));
  return descriptors.add(at::ArrayRef<Value>(array));
}

void* describe(Descriptors& descriptors, std::string_view type, pybind11::handle value) {
  if (type == "aclTensor*") return descriptors.add(View(value.cast<Tensor>()));
  if (type == "aclTensorList*") return describe_array<Tensor>(descriptors, value);
  if (type == "aclIntArray*") return describe_array<int64_t>(descriptors, value);
  if (type == "aclFloatArray*") return describe_array<float>(descriptors, value);
  if (type == "aclBoolArray*") return describe_array<bool>(descriptors, value);
  if (type == "aclScalarList*") return describe_array<at::Scalar>(descriptors, value);
  TORCH_INTERNAL_ASSERT(type == "aclScalar*");
  if (!pybind11::detail::make_caster<Tensor>().load(value, false))
    return descriptors.add(from_python<at::Scalar>(value));
  const Tensor typed = value.cast<Tensor>();
  return descriptors.add(typed.const_data_ptr(), typed.scalar_type());
}

// `described` maps the index of each argument that needs a descriptor to its C type.
void call_by_name(const Launcher& launcher, const pybind11::object& call_planner, pybind11::list arguments,
                  const pybind11::dict& described) {
  HANDLE_TH_ERRORS
  const auto address = [](void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const auto plan = std::make_shared<Plan>();
  for (const auto& [index, type] : described) {
    const pybind11::object value = arguments[index];
    if (!value.is_none()) arguments[index] = address(describe(*plan, type.cast<std::string_view>(), value));
  }
  const pybind11::gil_scoped_release no_gil;
  launcher.run(plan, [&](uint64_t* bytes, aclOpExecutor** executor) {
    const pybind11::gil_scoped_acquire gil;
    return call_planner(*arguments, address(bytes), address(executor)).cast<int>();
  });
  END_HANDLE_TH_ERRORS_PYBIND
}

const Binding by_name_binding([](pybind11::module_& module) {
  const auto planner = [](const Launcher& launcher) {
    return reinterpret_cast<uintptr_t>(launcher.planner());
  };
  pybind11::class_<Launcher>(module, "_Launcher", pybind11::module_local())
      .def(pybind11::init<std::string>())
      .def("is_installed", &Launcher::is_installed)
      .def("planner", torch::wrap_pybind_function(planner))
      .def("call", call_by_name);
  define(module, "_data_type", +[](ScalarType dtype) { return static_cast<int>(data_type(dtype)); });
});

}  // namespace
}  // namespace apex::ascend
