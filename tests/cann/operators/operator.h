// The vocabulary in which operators are defined. README.md shows how to add one.
#pragma once

#include "runtime/call.h"
#include "runtime/device.h"
#include "runtime/host.h"

// Defines both phases of aclnn<Name>, in libopapi_<library>.so, and its header. The body that follows is
// phase one: it checks the arguments and returns the kernel. Null pointers, ranks above 8 and views that
// leave their storage have been refused before it runs.
#define ACLNN(library, Name, ...)                                                               \
  static Kernel plan_##Name(__VA_ARGS__);                                                       \
  static const bool defined_##Name = Entry<plan_##Name>::define(#library, #Name, #__VA_ARGS__); \
  static Kernel plan_##Name(__VA_ARGS__)

// Marks a parameter that may be null.
#define NULLABLE

// Refuses the call with a status code and a message, given in pieces.
#define REQUIRE(condition, code, ...) \
  if (!(condition)) throw Error {     \
      code, c10::str(__VA_ARGS__)     \
    }

namespace cann {

using at::kBFloat16, at::kBool, at::kByte, at::kChar, at::kDouble, at::kFloat, at::kHalf, at::kInt, at::kLong,
    at::kShort, at::Tensor;

// Wraps code that calls ATen. Where ATen objects, a device would have left the bounds of some buffer.
inline Kernel on_cpu(Kernel kernel) {
  if (!kernel) return kernel;
  return [kernel] {
    const PlainDispatch plain;
    try {
      kernel();
    } catch (const c10::Error& error) {
      throw Error{kKernelFault, error.what_without_backtrace()};
    }
  };
}

template <auto check>
struct Entry;

template <class... Types, Kernel (*check)(Types...)>
struct Entry<check> {
  static inline const Operator* op;
  static int plan(Types... values, uint64_t* workspace_size, aclOpExecutor** executor) {
    return op->plan(
        {Argument(values)...}, [&] { return on_cpu(check(values...)); }, workspace_size, executor);
  }
  static int launch(void* workspace, uint64_t size, aclOpExecutor* executor, void* stream) {
    return op->launch(workspace, size, executor, stream);
  }
  static bool define(const char* library, const char* name, const char* declaration) {
    op = new Operator(library, name, declaration, reinterpret_cast<void*>(plan),
                      reinterpret_cast<void*>(launch));
    return true;
  }
};

// Element types

inline at::ScalarType type(aclDataType dtype) {
  static const std::map<int, at::ScalarType> types = {{0, kFloat},
                                                      {1, kHalf},
                                                      {2, kChar},
                                                      {3, kInt},
                                                      {4, kByte},
                                                      {6, kShort},
                                                      {7, at::kUInt16},
                                                      {8, at::kUInt32},
                                                      {9, kLong},
                                                      {10, at::kUInt64},
                                                      {11, kDouble},
                                                      {12, kBool},
                                                      {16, at::kComplexFloat},
                                                      {17, at::kComplexDouble},
                                                      {27, kBFloat16}};
  REQUIRE(types.count(dtype), kInvalid, "unknown aclDataType ", int(dtype));
  return types.at(dtype);
}
inline at::ScalarType type(const aclTensor* tensor) { return type(tensor->dtype); }
inline at::ScalarType type(const aclScalar* scalar) { return type(scalar->dtype); }

// A set, written as in `kFloats | kInt`.
struct Dtypes {
  constexpr Dtypes(at::ScalarType dtype) : bits(uint64_t{1} << int(dtype)) {}
  constexpr bool has(Dtypes other) const { return bits & other.bits; }
  uint64_t bits;
};
constexpr Dtypes operator|(Dtypes left, Dtypes right) { return left.bits |= right.bits, left; }

constexpr Dtypes kFloats = Dtypes(kFloat) | kHalf | kBFloat16;
constexpr Dtypes kIndices = Dtypes(kInt) | kLong;
constexpr Dtypes kIntegers = kIndices | kShort | kChar | kByte;
constexpr Dtypes kComplex = Dtypes(at::kComplexFloat) | at::kComplexDouble;
constexpr Dtypes kReals = kFloats | kDouble | kIntegers;
constexpr Dtypes kCommon = kReals | kBool | kComplex;
constexpr Dtypes kEvery = kCommon | at::kUInt16 | at::kUInt32 | at::kUInt64;

// Checks for phase one. Each passes over null tensors.

using Tensors = std::initializer_list<const aclTensor*>;

inline void check_dtype(Tensors tensors, Dtypes allowed) {
  for (auto* tensor : tensors)
    REQUIRE(!tensor || allowed.has(type(tensor)), kInvalid, name_of(tensor), " must not have dtype ",
            type(tensor));
}

inline void check_same_dtype(const aclTensor* first, Tensors others) {
  for (auto* other : others)
    REQUIRE(!first || !other || other->dtype == first->dtype, kInvalid, name_of(other), " has dtype ",
            type(other), " but ", name_of(first), " has ", type(first));
}

inline void check_castable(at::ScalarType result, const aclTensor* out) {
  REQUIRE(at::canCast(result, type(out)), kInvalid, "a result of dtype ", result, " cannot be cast to ",
          type(out));
}

inline void check_shape(Tensors tensors, const Dims& shape, int code = kInvalid) {
  for (auto* tensor : tensors)
    REQUIRE(!tensor || tensor->shape == shape, code, name_of(tensor), " has shape ", to_json(tensor->shape),
            ", not ", to_json(shape));
}

inline void check_rank(Tensors tensors, int64_t rank, int code = kInvalid) {
  for (auto* tensor : tensors)
    REQUIRE(!tensor || tensor->rank() == rank, code, name_of(tensor), " has ", tensor->rank(),
            " dimensions, not ", rank);
}

// An operator without this check takes the bytes of a private format as they lie.
inline void check_base_format(Tensors tensors) {
  for (auto* tensor : tensors)
    REQUIRE(!tensor || !is_private_format(tensor->format), kInvalid, name_of(tensor),
            " has the private format ", tensor->format);
}

// The last step of a composed operator, which copies its result to the caller's view.
inline void check_view_copy(const aclTensor* out, const Dims& shape) {
  if (out && !(out->numel() == 1 && product(shape) == 1)) check_shape({out}, shape, kInnerNull);
}

// Returns the axis counted from the front.
inline int64_t check_axis(const aclTensor* tensor, int64_t axis) {
  const int64_t rank = std::max<int64_t>(tensor->rank(), 1);
  REQUIRE(-rank <= axis && axis < rank, kInvalid, name_of(tensor), " has no axis ", axis);
  return (axis + rank) % rank;
}

inline Dims broadcast(const Dims& left, const Dims& right) {
  const bool left_longer = left.size() >= right.size();
  Dims shape = left_longer ? left : right;
  const Dims& shorter = left_longer ? right : left;
  for (size_t back = 1; back <= shorter.size(); ++back) {
    int64_t &size = shape.end()[-back], other = shorter.end()[-back];
    REQUIRE(size == other || size == 1 || other == 1, kInvalid, to_json(left), " and ", to_json(right),
            " do not broadcast");
    if (size == 1) size = other;
  }
  return shape;
}

// Data, for kernels only: in phase one, the launches that produce it may still be queued.

inline Tensor read(const aclTensor* tensor) {
  if (tensor->empty()) return at::empty(tensor->shape, type(tensor));
  return at::from_blob(tensor->data(), tensor->shape, tensor->strides, type(tensor));
}
inline Tensor read(const aclTensor* tensor, at::ScalarType dtype) { return read(tensor).to(dtype); }
inline Tensor wide(const aclTensor* tensor) { return read(tensor, kFloat); }

// As a tensor without dimensions.
inline Tensor read(const aclScalar* scalar) {
  return at::from_blob(const_cast<char*>(scalar->bytes), {}, type(scalar));
}
inline at::Scalar number(const aclScalar* scalar) { return read(scalar).item(); }

// Casts, and follows the strides of `out`, as composed operators do. Nothing is written to a null tensor.
inline void write(const aclTensor* out, const Tensor& result) {
  if (out) read(out).copy_(out->numel() == 1 && result.numel() == 1 ? result.reshape(out->shape) : result);
}

// Ignores the shape and strides of `out`, as generated operators do.
inline void write_dense(const aclTensor* out, const Tensor& result) {
  REQUIRE(
      result.numel() <= out->numel() && out->span_bytes() >= result.numel() * element_type(out->dtype).bytes,
      kKernelFault, "the kernel writes beyond ", name_of(out));
  at::from_blob(out->data(), result.sizes(), type(out)).copy_(result);
}

}  // namespace cann
