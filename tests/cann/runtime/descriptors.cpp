#include "runtime/descriptors.h"

#include <cmath>
#include <cstdio>
#include <mutex>
#include <unordered_map>

#include "runtime/control.h"

namespace cann {
namespace {

std::mutex& live_mutex = *new std::mutex;
auto& live = *new std::unordered_map<const void*, uint64_t>;
uint64_t created = 0;

template <class Values, class Format>
std::string json_list(const Values& values, Format format) {
  std::string text;
  for (const auto& value : values) text += (text.empty() ? "" : ",") + format(value);
  return "[" + text + "]";
}

std::string json_bool(bool value) { return value ? "true" : "false"; }

template <class Array, class Value>
Array* create_array(const char* function, const Value* values, uint64_t size) {
  if (guarded(function, [&] { throw_injected_fault(function); })) return nullptr;
  auto* array = new Array;
  array->values.assign(values, values + size);
  return array;
}

// In CANN this corrupts the heap, and nobody reads the status, so only a crash gets noticed.
void abort_unless_live(const void* descriptor) {
  if (!descriptor || serial_of(descriptor)) return;
  fputs("emulated CANN: a descriptor was destroyed twice\n", stderr);
  abort();
}

int destroy(const Descriptor* descriptor) {
  abort_unless_live(descriptor);
  return delete descriptor, 0;
}

// A list owns its members.
int destroy_list(const auto* list) {
  abort_unless_live(list);
  if (list)
    for (const Descriptor* member : list->values) destroy(member);
  return destroy(list);
}

}  // namespace

Descriptor::Descriptor() {
  std::lock_guard lock(live_mutex);
  live[this] = ++created;
  ++cann_shared.descriptors;
}

Descriptor::~Descriptor() {
  std::lock_guard lock(live_mutex);
  live.erase(this);
  --cann_shared.descriptors;
}

uint64_t serial_of(const void* descriptor) {
  std::lock_guard lock(live_mutex);
  auto found = live.find(descriptor);
  return found == live.end() ? 0 : found->second;
}

std::string to_json(double value) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
  char text[32];
  snprintf(text, sizeof text, "%.17e", value);
  return text;
}

std::string to_json(const Dims& values) {
  return json_list(values, [](int64_t value) { return std::to_string(value); });
}

}  // namespace cann

using namespace cann;

bool aclTensor::contiguous() const {
  int64_t expected = 1;
  for (int64_t axis = rank() - 1; axis >= 0; expected *= shape[axis--])
    if (shape[axis] != 1 && strides[axis] != expected) return empty();
  return true;
}

int64_t aclTensor::span_bytes() const {
  int64_t last = 0;
  for (int64_t axis = 0; axis < rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  return empty() ? 0 : (last + 1) * element_type(dtype).bytes;
}

std::string aclTensor::json() const {
  return "{\"shape\":" + to_json(shape) + ",\"dtype\":\"" + element_type(dtype).torch_name +
         "\",\"strides\":" + to_json(strides) + ",\"offset\":" + std::to_string(offset) +
         ",\"format\":" + std::to_string(format) + ",\"storage_shape\":" + to_json(storage_shape) +
         ",\"data_ptr\":" +
         std::to_string(reinterpret_cast<uintptr_t>(storage) + offset * element_type(dtype).bytes) + "}";
}

std::string aclScalar::json() const {
  const Dims raw(bytes, bytes + element_type(dtype).bytes);
  return "{\"bytes\":" + to_json(raw) + ",\"dtype\":\"" + element_type(dtype).torch_name + "\"}";
}

std::string aclFloatArray::json() const {
  return json_list(values, [](float value) { return to_json(value); });
}

std::string aclBoolArray::json() const { return json_list(values, json_bool); }

std::string aclScalarList::json() const {
  return json_list(values, [](const aclScalar* scalar) { return scalar->json(); });
}

std::string aclTensorList::json() const {
  return json_list(values, [](const aclTensor* tensor) { return tensor ? tensor->json() : "null"; });
}

std::vector<const aclTensor*> aclTensorList::tensors() const { return values; }

extern "C" {

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType dtype, const int64_t* strides,
                           int64_t offset, int format, const int64_t* storage_shape, uint64_t storage_rank,
                           void* storage) {
  if (guarded("aclCreateTensor", [] { throw_injected_fault("aclCreateTensor"); })) return nullptr;
  if ((!shape && rank) || (!storage_shape && storage_rank)) return nullptr;
  auto* tensor = new aclTensor;
  tensor->shape.assign(shape, shape + rank);
  tensor->storage_shape.assign(storage_shape, storage_shape + storage_rank);
  tensor->strides.resize(rank);
  for (int64_t axis = rank - 1, dense = 1; axis >= 0; dense *= shape[axis--])
    tensor->strides[axis] = strides ? strides[axis] : dense;
  tensor->dtype = dtype;
  tensor->offset = offset;
  tensor->format = format;
  tensor->storage = static_cast<char*>(storage);
  return tensor;
}

aclScalar* aclCreateScalar(void* value, aclDataType dtype) {
  if (!value || guarded("aclCreateScalar", [] { throw_injected_fault("aclCreateScalar"); })) return nullptr;
  auto* scalar = new aclScalar;
  scalar->dtype = dtype;
  memcpy(scalar->bytes, value, element_type(dtype).bytes);
  return scalar;
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t size) {
  return create_array<aclIntArray>("aclCreateIntArray", values, size);
}

aclFloatArray* aclCreateFloatArray(const float* values, uint64_t size) {
  return create_array<aclFloatArray>("aclCreateFloatArray", values, size);
}

aclBoolArray* aclCreateBoolArray(const bool* values, uint64_t size) {
  return create_array<aclBoolArray>("aclCreateBoolArray", values, size);
}

aclScalarList* aclCreateScalarList(const aclScalar* const* values, uint64_t size) {
  return create_array<aclScalarList>("aclCreateScalarList", values, size);
}

aclTensorList* aclCreateTensorList(const aclTensor* const* values, uint64_t size) {
  return create_array<aclTensorList>("aclCreateTensorList", values, size);
}

int aclDestroyTensor(const aclTensor* tensor) { return destroy(tensor); }
int aclDestroyScalar(const aclScalar* scalar) { return destroy(scalar); }
int aclDestroyIntArray(const aclIntArray* array) { return destroy(array); }
int aclDestroyFloatArray(const aclFloatArray* array) { return destroy(array); }
int aclDestroyBoolArray(const aclBoolArray* array) { return destroy(array); }
int aclDestroyScalarList(const aclScalarList* list) { return destroy_list(list); }
int aclDestroyTensorList(const aclTensorList* list) { return destroy_list(list); }
}
