// The objects in which CANN takes tensors, scalars and arrays.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

struct aclTensor;
struct aclTensorList;
struct aclScalar;
struct aclScalarList;
struct aclIntArray;
struct aclFloatArray;
struct aclBoolArray;

namespace apex::ascend {

using at::IntArrayRef;
using at::ScalarType;
using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr int64_t kFormatND = 2, kFormatNZ = 29;
constexpr int64_t kMaxRank = 8;

// A tensor as an operator is to see it. Unlike a torch view, it costs no dispatch and no allocation.
struct View {
  View(Tensor tensor);  // an undefined one becomes a null argument
  View(const OptionalTensor& tensor) : View(tensor.value_or(Tensor())) {}
  View(Tensor tensor, IntArrayRef sizes, IntArrayRef strides, int64_t offset)
      : tensor(std::move(tensor)), sizes(sizes), strides(strides), offset(offset) {}

  Tensor tensor;
  at::DimVector sizes, strides;
  int64_t offset = 0;
  std::optional<int64_t> format;  // to tag the bytes otherwise than torch_npu does
};

// The value of C's aclDataType.
enum class DataType : int {};
DataType data_type(ScalarType dtype);

// Whether torch_npu stores the tensor in a blocked layout, such as FRACTAL_NZ, that its strides do not show.
bool has_private_format(const Tensor& tensor);

// Owns the descriptors of one call, which must outlive its launch. It keeps no tensor alive.
class Descriptors {
 public:
  Descriptors() = default;
  Descriptors(const Descriptors&) = delete;
  ~Descriptors() { clear(); }

  aclTensor* add(const View& view);
  aclTensorList* add(at::ArrayRef<View> views);
  aclTensorList* add(at::TensorList tensors);
  aclScalar* add(const at::Scalar& scalar);
  aclScalar* add(const void* value, ScalarType dtype);
  aclScalarList* add(at::ArrayRef<at::Scalar> scalars);
  aclIntArray* add(IntArrayRef values);
  aclFloatArray* add(at::ArrayRef<float> values);
  aclBoolArray* add(at::ArrayRef<bool> values);
  void clear();

  // The one device of all the tensors added.
  std::optional<at::Device> device;

 private:
  using Destroy = int(const void*);
  struct Kind;
  template <class Descriptor, class... Arguments>
  Descriptor* create(const Kind& kind, Arguments... arguments);
  template <class List, class Item>
  List* create_list(const Kind& kind, at::ArrayRef<Item> items);

  c10::SmallVector<std::pair<const void*, Destroy*>, 12> owned_;
};

}  // namespace apex::ascend
