#include "descriptors.h"

#include <ATen/EmptyTensor.h>
#include <torch_npu/csrc/core/npu/NPUFormat.h>

#include "installation.h"

namespace apex::ascend {
namespace {

constexpr int64_t kFormatNCHW = 0, kFormatNHWC = 1, kFormatNCDHW = 30, kFormatNCL = 47;

bool is_private(int64_t format) {
  return format != kFormatND && format != kFormatNCHW && format != kFormatNHWC && format != kFormatNCDHW;
}

// Convolutions and their like read the meaning of the axes from this tag, so it follows torch_npu's.
int64_t format_of_rank(size_t rank) {
  return rank == 3 ? kFormatNCL : rank == 4 ? kFormatNCHW : rank == 5 ? kFormatNCDHW : kFormatND;
}

}  // namespace

View::View(Tensor given) : tensor(std::move(given)) {
  if (!tensor.defined()) return;
  sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  strides.assign(tensor.strides().begin(), tensor.strides().end());
  offset = tensor.storage_offset();
}

DataType data_type(ScalarType dtype) {
  static constexpr std::pair<ScalarType, int> kCodes[] = {
      {at::kFloat, 0},        {at::kHalf, 1},          {at::kBFloat16, 27},      {at::kChar, 2},
      {at::kInt, 3},          {at::kByte, 4},          {at::kShort, 6},          {at::kUInt16, 7},
      {at::kUInt32, 8},       {at::kLong, 9},          {at::kUInt64, 10},        {at::kDouble, 11},
      {at::kBool, 12},        {at::kComplexFloat, 16}, {at::kComplexDouble, 17}, {at::kComplexHalf, 33},
      {at::kFloat8_e5m2, 35}, {at::kFloat8_e4m3fn, 36}};
  for (const auto& [known, code] : kCodes)
    if (known == dtype) return DataType{code};
  TORCH_CHECK_TYPE(false, "CANN has no dtype for ", dtype);
}

bool has_private_format(const Tensor& tensor) { return is_private(at_npu::native::get_npu_format(tensor)); }

struct Descriptors::Kind {
  explicit Kind(const std::string& type)
      : name("aclCreate" + type),
        create(require_operator_symbol<void()>(name.c_str())),
        destroy(require_operator_symbol<Destroy>(("aclDestroy" + type).c_str())) {}
  std::string name;
  void (*create)();
  Destroy* destroy;
};

template <class Descriptor, class... Arguments>
Descriptor* Descriptors::create(const Kind& kind, Arguments... arguments) {
  Descriptor* descriptor = reinterpret_cast<Descriptor* (*)(Arguments...)>(kind.create)(arguments...);
  TORCH_CHECK(descriptor, kind.name, " failed");
  owned_.emplace_back(descriptor, kind.destroy);
  return descriptor;
}

template <class List, class Item>
List* Descriptors::create_list(const Kind& kind, at::ArrayRef<Item> items) {
  const size_t first = owned_.size();
  c10::SmallVector<const void*, 32> members;
  for (const Item& item : items) members.push_back(add(item));
  List* list = create<List>(kind, members.data(), uint64_t{members.size()});
  owned_.erase(owned_.begin() + first, owned_.end() - 1);  // a list destroys its members
  return list;
}

aclTensor* Descriptors::add(const View& view) {
  const Tensor& tensor = view.tensor;
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(tensor.is_privateuseone(), "a tensor is on ", tensor.device(), ", but must be on an NPU");
  if (!device) device = tensor.device();
  TORCH_CHECK(tensor.device() == *device, "tensors are on ", *device, " and ", tensor.device());

  const at::Storage& storage = tensor.storage();
  const size_t needed =
      at::detail::computeStorageNbytes(view.sizes, view.strides, tensor.itemsize(), view.offset);
  TORCH_CHECK(needed <= storage.nbytes(), "a tensor of shape ", tensor.sizes(), " needs ", needed,
              " bytes, but its storage has ", storage.nbytes());

  int64_t format = at_npu::native::get_npu_format(tensor);
  at::DimVector storage_sizes{static_cast<int64_t>(storage.nbytes() / tensor.itemsize())};
  if (is_private(format)) {
    storage_sizes = at::DimVector(at_npu::native::get_npu_storage_sizes(tensor));
  } else {
    format = format_of_rank(view.sizes.size());
  }
  static const Kind kind("Tensor");
  return create<aclTensor>(kind, view.sizes.data(), uint64_t{view.sizes.size()},
                           data_type(tensor.scalar_type()), view.strides.data(), view.offset,
                           static_cast<int>(view.format.value_or(format)), storage_sizes.data(),
                           uint64_t{storage_sizes.size()}, storage.data());
}

aclTensorList* Descriptors::add(at::ArrayRef<View> views) {
  static const Kind kind("TensorList");
  return create_list<aclTensorList>(kind, views);
}

aclTensorList* Descriptors::add(at::TensorList tensors) {
  return add(at::ArrayRef<View>(std::vector<View>(tensors.begin(), tensors.end())));
}

aclScalar* Descriptors::add(const at::Scalar& scalar) {
  const auto add_as = [&](auto value) { return add(&value, c10::CppTypeToScalarType<decltype(value)>()); };
  if (scalar.isFloatingPoint()) return add_as(scalar.toDouble());
  if (scalar.isComplex()) return add_as(scalar.toComplexDouble());
  return scalar.isBoolean() ? add_as(scalar.toBool()) : add_as(scalar.toLong());
}

aclScalar* Descriptors::add(const void* value, ScalarType dtype) {
  static const Kind kind("Scalar");
  return create<aclScalar>(kind, value, data_type(dtype));
}

aclScalarList* Descriptors::add(at::ArrayRef<at::Scalar> scalars) {
  static const Kind kind("ScalarList");
  return create_list<aclScalarList>(kind, scalars);
}

aclIntArray* Descriptors::add(IntArrayRef values) {
  static const Kind kind("IntArray");
  return create<aclIntArray>(kind, values.data(), uint64_t{values.size()});
}

aclFloatArray* Descriptors::add(at::ArrayRef<float> values) {
  static const Kind kind("FloatArray");
  return create<aclFloatArray>(kind, values.data(), uint64_t{values.size()});
}

aclBoolArray* Descriptors::add(at::ArrayRef<bool> values) {
  static const Kind kind("BoolArray");
  return create<aclBoolArray>(kind, values.data(), uint64_t{values.size()});
}

void Descriptors::clear() {
  for (const auto& [descriptor, destroy] : owned_) destroy(descriptor);
  owned_.clear();
}

}  // namespace apex::ascend
