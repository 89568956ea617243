// The Python module of one instruction set. It reads tensors through their Python methods, so it needs no
// torch header and one build serves every torch.
#include <Python.h>

#include <memory>
#include <string>

#include "kernel.h"

namespace apex::host {
namespace {

struct PythonError {};  // the exception is already set

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

PyObject* checked(PyObject* object) {
  if (!object) throw PythonError{};
  return object;
}

template <class Number>
Number checked_number(Number number) {
  if (number == -1 && PyErr_Occurred()) throw PythonError{};
  return number;
}

PyObject* python(Value* value) { return reinterpret_cast<PyObject*>(value); }

// Looked up once, and kept for the life of the process.
struct {
  PyObject *data_ptr, *dtype, *shape, *stride, *get_num_threads;
  std::vector<PyObject*> dtypes;  // in the order of DType
} torch;

void look_up_torch() {
  const Owned module(checked(PyImport_ImportModule("torch")));
  const auto attribute = [&](const char* name) {
    return checked(PyObject_GetAttrString(module.get(), name));
  };
  const auto intern = [](const char* name) { return checked(PyUnicode_InternFromString(name)); };
  torch = {intern("data_ptr"), intern("dtype"), intern("shape"), intern("stride"),
           attribute("get_num_threads")};
  for (const char* name :
       {"float32", "bfloat16", "float16", "float64", "bool", "uint8", "int8", "int32", "int64"}) {
    torch.dtypes.push_back(attribute(name));
  }
}

Owned call_method(PyObject* object, PyObject* name) {
  return Owned(checked(PyObject_CallMethodObjArgs(object, name, nullptr)));
}

PyObject* call_kernel(PyObject* index, PyObject* const* arguments, Py_ssize_t count) try {
  const Kernel& kernel = kernels()[PyLong_AsSize_t(index)];
  if (static_cast<size_t>(count) != kernel.arity) {
    throw std::invalid_argument(std::string(kernel.name) + " takes " + std::to_string(kernel.arity) +
                                " arguments");
  }
  // OpenMP's thread count is per thread, and torch hands its setting to a new thread when first asked.
  [[maybe_unused]] thread_local const bool thread_is_set_up =
      Owned(checked(PyObject_CallNoArgs(torch.get_num_threads))) != nullptr;
  return PyFloat_FromDouble(kernel.call(reinterpret_cast<Value* const*>(arguments)));
} catch (const PythonError&) {
  return nullptr;
} catch (const std::bad_alloc&) {
  return PyErr_NoMemory();
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

// The best instruction set that this processor runs; only the baseline module is safe to ask.
const char* best_isa() {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
  if (HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")) {
    return HAS("avx512bf16") && HAS("avx512vnni") ? "avx512bf16" : "avx512";
  }
  if (HAS("avx2") && HAS("fma")) return "avx2";  // every such processor has F16C too
#undef HAS
#endif
  return "baseline";
}

PyObject* create_module(const char* name) try {
  look_up_torch();
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, name, nullptr, -1};
  static std::vector<PyMethodDef> methods(kernels().size());
  Owned module(checked(PyModule_Create(&definition)));
  for (size_t i = 0; i < methods.size(); ++i) {
    const auto entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_kernel));
    methods[i] = {kernels()[i].name, entry, METH_FASTCALL, nullptr};
    const Owned index(checked(PyLong_FromSize_t(i)));
    const Owned function(checked(PyCFunction_New(&methods[i], index.get())));
    checked_number(PyModule_AddObjectRef(module.get(), methods[i].ml_name, function.get()));
  }
  checked_number(PyModule_AddStringConstant(module.get(), "best_isa", best_isa()));
  return module.release();
} catch (const PythonError&) {
  return nullptr;
}

}  // namespace

void read(Value* value, bool& flag) { flag = checked_number(PyObject_IsTrue(python(value))); }
void read(Value* value, int64_t& number) { number = checked_number(PyLong_AsLongLong(python(value))); }
void read(Value* value, double& number) { number = checked_number(PyFloat_AsDouble(python(value))); }

void read(Value* value, char*& data) {
  data = static_cast<char*>(PyLong_AsVoidPtr(call_method(python(value), torch.data_ptr).get()));
  // FSDP and offloading free a tensor's storage and leave its shape.
  if (!data && checked_number(PyObject_IsTrue(
                   Owned(checked(PyObject_CallMethod(python(value), "numel", nullptr))).get()))) {
    throw std::invalid_argument("a tensor has elements, but its storage has been freed");
  }
}

void read(Value* value, Buffer& buffer) {
  if (python(value) == Py_None) return;
  read(value, buffer.data);
  const Owned dtype(checked(PyObject_GetAttr(python(value), torch.dtype)));
  for (size_t i = 0; i < torch.dtypes.size(); ++i) {
    if (torch.dtypes[i] == dtype.get()) {
      buffer.dtype = static_cast<DType>(i);
      return;
    }
  }
  throw std::invalid_argument("a tensor has a dtype that no CPU kernel takes");
}

void read(Value* value, Tensor& tensor) {
  if (python(value) == Py_None) return;
  read(value, static_cast<Buffer&>(tensor));
  const Owned sizes(checked(PyObject_GetAttr(python(value), torch.shape)));
  const Owned strides = call_method(python(value), torch.stride);
  tensor.dims.resize(checked_number(PyTuple_Size(sizes.get())));
  for (size_t i = 0; i < tensor.dims.size(); ++i) {
    tensor.dims[i] = {checked_number(PyLong_AsLongLong(checked(PyTuple_GetItem(sizes.get(), i)))),
                      checked_number(PyLong_AsLongLong(checked(PyTuple_GetItem(strides.get(), i))))};
  }
}

std::vector<Value*> items(Value* sequence) {
  PyObject* object = python(sequence);
  const bool is_list = PyList_Check(object);
  std::vector<Value*> values(checked_number(is_list ? PyList_Size(object) : PyTuple_Size(object)));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = reinterpret_cast<Value*>(is_list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i));
  }
  return values;
}

void run_unlocked(const std::function<void()>& work) {
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> unlocked(PyEval_SaveThread(),
                                                                          PyEval_RestoreThread);
  work();
}

}  // namespace apex::host

#define APEX_DEFINE_MODULE(name) \
  PyMODINIT_FUNC PyInit_##name() { return apex::host::create_module(#name); }
#define APEX_EXPAND(macro, argument) macro(argument)
APEX_EXPAND(APEX_DEFINE_MODULE, APEX_MODULE)
