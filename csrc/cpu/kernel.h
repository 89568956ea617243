// What a kernel's arguments look like, and how it gets a name in Python.
//
// A kernel is a function of tensors, numbers and vectors of them that returns nothing or a number. It trusts
// the op layer's checks, runs without the GIL, and may throw. `APEX_KERNEL(name)` exports it.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <tuple>
#include <type_traits>
#include <vector>

namespace apex {

enum class DType { float32, bfloat16, float16, float64, boolean, uint8, int8, int32, int64 };

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t sizes[] = {4, 2, 2, 8, 1, 1, 1, 4, 8};
  return sizes[static_cast<int>(dtype)];
}

// A tensor whose layout the kernel already knows, which makes it cheaper to pass. None has no data.
struct Buffer {
  char* data = nullptr;
  DType dtype = DType::float32;

  explicit operator bool() const { return data != nullptr; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

struct Dim {
  int64_t size, stride;  // in elements
};

struct Tensor : Buffer {
  std::vector<Dim> dims;

  // A negative index counts from the end.
  const Dim& dim(int index) const { return dims[index < 0 ? dims.size() + index : index]; }
  int64_t size(int index) const { return dim(index).size; }
  int64_t stride(int index) const { return dim(index).stride; }
  int64_t numel() const {
    int64_t count = 1;
    for (const Dim& dim : dims) count *= dim.size;
    return count;
  }
};

// The program that hosts the kernels defines these: module.cpp for Python, tests/arm for an emulator.
namespace host {

struct Value;
void read(Value* value, bool& flag);
void read(Value* value, int64_t& number);
void read(Value* value, double& number);
void read(Value* value, char*& data);  // of a tensor
void read(Value* value, Buffer& buffer);
void read(Value* value, Tensor& tensor);
std::vector<Value*> items(Value* sequence);
void run_unlocked(const std::function<void()>& work);

struct Kernel {
  const char* name;
  size_t arity;
  double (*call)(Value* const* arguments);
};

inline std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

template <class T>
void read(Value* sequence, std::vector<T>& elements) {
  for (Value* item : items(sequence)) read(item, elements.emplace_back());
}

template <auto function, class Result, class... Parameters>
bool add_kernel(const char* name, Result (*)(Parameters...)) {
  const auto call = [](Value* const* values) {
    std::tuple<std::decay_t<Parameters>...> arguments;
    std::apply([&](auto&... argument) { (read(*values++, argument), ...); }, arguments);
    double result = 0;
    run_unlocked([&] {
      if constexpr (std::is_void_v<Result>) {
        std::apply(function, arguments);
      } else {
        result = std::apply(function, arguments);
      }
    });
    return result;
  };
  kernels().push_back({name, sizeof...(Parameters), call});
  return true;
}

}  // namespace host
}  // namespace apex

#define APEX_KERNEL(name) [[maybe_unused]] const bool name##_added = host::add_kernel<name>(#name, name)
