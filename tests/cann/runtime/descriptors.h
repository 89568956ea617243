// The descriptors that aclnn operators take.
#pragma once

#include <string>

#include "runtime/device.h"
#include "runtime/types.h"

struct aclTensor;

namespace cann {

struct Descriptor {
  Descriptor();
  Descriptor(const Descriptor&) = delete;
  virtual ~Descriptor();
  virtual std::string json() const = 0;
  virtual std::vector<const aclTensor*> tensors() const { return {}; }
};

// Tells a live descriptor from any other that was or will be at its address. 0 if none lives there.
uint64_t serial_of(const void* descriptor);

std::string to_json(double value);
std::string to_json(const Dims& values);

}  // namespace cann

struct aclTensor : cann::Descriptor {
  cann::Dims shape, strides, storage_shape;
  cann::aclDataType dtype;
  int64_t offset;
  int format;
  char* storage;

  int64_t rank() const { return shape.size(); }
  int64_t numel() const { return cann::product(shape); }
  bool empty() const { return numel() == 0; }
  bool contiguous() const;
  char* data() const { return cann::backing(storage) + offset * cann::element_type(dtype).bytes; }
  // From the first element to the end of the last.
  int64_t span_bytes() const;
  std::string json() const override;
  std::vector<const aclTensor*> tensors() const override { return {this}; }
};

struct aclScalar : cann::Descriptor {
  cann::aclDataType dtype;
  alignas(16) char bytes[16] = {};
  std::string json() const override;
};

struct aclIntArray : cann::Descriptor {
  cann::Dims values;
  std::string json() const override { return cann::to_json(values); }
};

struct aclFloatArray : cann::Descriptor {
  std::vector<float> values;
  std::string json() const override;
};

struct aclBoolArray : cann::Descriptor {
  std::vector<bool> values;
  std::string json() const override;
};

struct aclScalarList : cann::Descriptor {
  std::vector<const aclScalar*> values;
  std::string json() const override;
};

struct aclTensorList : cann::Descriptor {
  std::vector<const aclTensor*> values;
  std::string json() const override;
  std::vector<const aclTensor*> tensors() const override;
};
