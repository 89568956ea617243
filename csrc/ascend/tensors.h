// Tensors in the form that operators take them, and the constants that they need.
#pragma once

#include <c10/util/FunctionRef.h>

#include <string_view>

#include "descriptors.h"

namespace apex::ascend {

// A new contiguous tensor on the device of `beside`.
Tensor empty(IntArrayRef sizes, ScalarType dtype, const Tensor& beside);

// The tensor itself, or a copy if it is in a private format.
Tensor plain(const Tensor& tensor);

// As `plain`, but a contiguous copy if the dtype is another.
Tensor cast(const Tensor& tensor, ScalarType dtype);

// A plain tensor under other sizes. It is copied only if its strides cannot express them.
View reshaped(const Tensor& tensor, IntArrayRef sizes);

// A tensor that depends on `key` alone. It is built once per stream, and kept while it is in recent use.
struct ConstantKey {
  std::string_view name;
  ScalarType dtype;
  std::array<int64_t, 2> numbers;
  bool operator==(const ConstantKey&) const = default;
};
Tensor constant(const ConstantKey& key, const Tensor& beside, c10::function_ref<Tensor()> build);

// A constant of `count` equal elements.
Tensor filled(int64_t count, double value, ScalarType dtype, const Tensor& beside);

// The constant 0, 1, ..., count - 1.
Tensor counting(int64_t count, ScalarType dtype, const Tensor& beside);

}  // namespace apex::ascend
