// The graph-operator interface that preceded aclnn. torch_npu still casts formats through it.
#include <string>

#include "runtime/control.h"
#include "runtime/device.h"
#include "runtime/types.h"

namespace cann {
namespace {

struct TensorDesc {
  aclDataType dtype;
  Dims shape, storage_shape;
  int format;
};
struct DataBuffer {
  char* data;
};

void cast_format(const TensorDesc& from, char* source, const TensorDesc& to, char* target) {
  const int64_t bytes = element_type(from.dtype).bytes;
  if (from.format == to.format || !(is_private_format(from.format) || is_private_format(to.format)))
    memmove(target, source, product(from.storage_shape) * bytes);
  else if (to.format == kNZ && !is_private_format(from.format))
    convert_nz(source, from.shape, target, to.storage_shape, bytes, true);
  else if (from.format == kNZ && !is_private_format(to.format))
    convert_nz(target, to.shape, source, from.storage_shape, bytes, false);
  else
    throw Error{207000, "FRACTAL_NZ is the only private format that is emulated"};
}

}  // namespace

extern "C" {

TensorDesc* aclCreateTensorDesc(aclDataType dtype, int rank, const int64_t* dims, int format) {
  return new TensorDesc{dtype, Dims(dims, dims + rank), Dims(dims, dims + rank), format};
}

void aclDestroyTensorDesc(TensorDesc* desc) { delete desc; }
int aclSetTensorFormat(TensorDesc* desc, int format) { return desc->format = format, 0; }
int aclSetTensorShape(TensorDesc* desc, int rank, const int64_t* dims) {
  return desc->storage_shape.assign(dims, dims + rank), 0;
}
size_t aclGetTensorDescNumDims(TensorDesc* desc) { return desc->shape.size(); }
int aclGetTensorDescDimV2(TensorDesc* desc, size_t axis, int64_t* size) {
  return *size = desc->shape.at(axis), 0;
}
int aclGetTensorDescFormat(TensorDesc* desc) { return desc->format; }
int aclGetTensorDescType(TensorDesc* desc) { return desc->dtype; }
DataBuffer* aclCreateDataBuffer(char* data, size_t) { return new DataBuffer{backing(data)}; }
int aclDestroyDataBuffer(DataBuffer* buffer) { return delete buffer, 0; }
void* aclopCreateAttr() { return new char; }
void aclopDestroyAttr(char* attributes) { delete attributes; }

int aclopCompileAndExecute(const char* type, int, TensorDesc** inputs, DataBuffer** input_data, int,
                           TensorDesc** outputs, DataBuffer** output_data, void*, int, int, const char*,
                           void* stream) {
  const std::string name = std::string("aclop") + type;
  return guarded(name, [&] {
    if (name != "aclopIdentity")
      throw Error{207000,
                  "not emulated. torch_npu takes a graph operator where it lacks the aclnn one, or for a "
                  "private format"};
    check_stream(stream);
    log_event("launch", name);
    cast_format(*inputs[0], input_data[0]->data, *outputs[0], output_data[0]->data);
  });
}
}

}  // namespace cann
