// Copies, casts and fills (ops-math: conversion/).
#include "operators/operator.h"

namespace cann {

ACLNN(math, InplaceCopy, aclTensor* selfRef, const aclTensor* src) {
  check_dtype({selfRef, src}, kEvery);
  check_shape({selfRef}, broadcast(selfRef->shape, src->shape));
  return [=] { write(selfRef, read(src).clone()); };
}

ACLNN(math, Cast, const aclTensor* self, const aclDataType dtype, aclTensor* out) {
  check_dtype({self}, kEvery);
  check_shape({out}, self->shape);
  REQUIRE(type(dtype) == type(out) || self->empty(), kInnerNull, "out does not have the dtype asked for");
  return [=] { write(out, read(self)); };
}

static Kernel fill(const aclTensor* self, std::function<Tensor()> filler) {
  return [=] { write(self, filler()); };
}

ACLNN(math, InplaceFillScalar, aclTensor* selfRef, const aclScalar* value) {
  check_dtype({selfRef}, kEvery);
  return fill(selfRef, [=] { return read(value); });
}

ACLNN(math, InplaceFillTensor, aclTensor* selfRef, const aclTensor* value) {
  check_dtype({selfRef, value}, kCommon);
  REQUIRE(value->rank() <= 1 && value->numel() == 1, kInvalid, "value must have one element");
  return fill(selfRef, [=] { return read(value).clone(); });
}

ACLNN(math, InplaceZero, aclTensor* selfRef) {
  check_dtype({selfRef}, kCommon | at::kUInt16);
  return fill(selfRef, [] { return at::zeros({}); });
}

ACLNN(math, InplaceOne, const aclTensor* selfRef) {
  check_dtype({selfRef}, kReals | kBool);
  return fill(selfRef, [] { return at::ones({}); });
}

ACLNN(math, InplaceMaskedFillScalar, aclTensor* selfRef, const aclTensor* mask, const aclScalar* value) {
  check_dtype({selfRef}, kFloats | kIndices | kChar | kBool);
  check_dtype({mask}, kBool);
  check_shape({selfRef}, broadcast(selfRef->shape, mask->shape));
  return [=] { write(selfRef, at::where(read(mask), read(value).to(type(selfRef)), read(selfRef))); };
}

constexpr Dtypes kFormatCastable = kFloats | kChar | kByte | kInt | at::kUInt32;

ACLNN(math, NpuFormatCast, const aclTensor* srcTensor, aclTensor* dstTensor) {
  check_dtype({srcTensor, dstTensor}, kFormatCastable);
  REQUIRE(srcTensor->contiguous() && dstTensor->contiguous(), kInvalid, "both tensors must be contiguous");
  const bool to_nz = dstTensor->format == kNZ;
  const aclTensor *plain = to_nz ? srcTensor : dstTensor, *nz = to_nz ? dstTensor : srcTensor;
  REQUIRE(nz->format == kNZ && !is_private_format(plain->format), kInvalid,
          "only casts to and from FRACTAL_NZ are emulated");
  REQUIRE(nz->storage_shape.size() >= 4, kInnerNull,
          "a FRACTAL_NZ storage shape has four dimensions or more");
  return [=] {
    convert_nz(plain->data(), plain->shape, nz->data(), nz->storage_shape, element_type(nz->dtype).bytes,
               to_nz);
  };
}

// The caller frees the shape with delete[]. Where this refuses, torch_npu takes the graph operator.
static int format_cast_shape(const aclTensor* tensor, int format, int extra_dtype, int64_t** shape,
                             uint64_t* rank, int* actual_format) {
  const bool to_nz = format == kNZ && !is_private_format(tensor->format) && tensor->rank() >= 2;
  const bool to_nd = format == kND && tensor->format == kNZ;
  if (!kFormatCastable.has(type(tensor))) return kInvalid;
  if (tensor->empty() || !(to_nz || to_nd)) return kRuntimeError;
  Dims dims = tensor->shape;
  if (to_nz) {
    const int64_t c0 = 32 / element_type(extra_dtype < 0 ? tensor->dtype : aclDataType(extra_dtype)).bytes;
    const int64_t rows = dims.end()[-2], columns = dims.back();
    dims.resize(dims.size() - 2);
    dims.insert(dims.end(), {(columns + c0 - 1) / c0, (rows + 15) / 16, 16, c0});
  }
  std::ranges::copy(dims, *shape = new int64_t[*rank = dims.size()]);
  *actual_format = format;
  return 0;
}

static const bool defined_format_cast_shape = (define_entry_point("aclnnNpuFormatCastCalculateSizeAndFormat",
                                                                  reinterpret_cast<void*>(format_cast_shape)),
                                               true);

}  // namespace cann
