#include "tensors.h"

#include <ATen/ATen.h>
#include <torch_npu/csrc/core/npu/NPUFormat.h>

#include <bit>
#include <cstring>
#include <list>

#include "launcher.h"
#include "stream.h"

namespace apex::ascend {
namespace {

ACLNN(Cast, const aclTensor* self, aclDataType dtype, aclTensor* out);

// The most recently used come first. One that is dropped can only be reused later in its own stream.
class Constants {
 public:
  Tensor find(const ConstantKey& key, at::Device device, void* stream) {
    const std::lock_guard lock(mutex_);
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->stream != stream || entry->key != key || entry->tensor.device() != device) continue;
      entries_.splice(entries_.begin(), entries_, entry);
      return entry->tensor;
    }
    return {};
  }

  void insert(const ConstantKey& key, void* stream, const Tensor& tensor) {
    const std::lock_guard lock(mutex_);
    // The largest is not counted, so that the mask of a long sequence does not push out all the others.
    size_t count = 1, bytes = tensor.nbytes(), largest = bytes;
    auto kept_end = entries_.begin();
    for (; kept_end != entries_.end(); ++kept_end) {
      bytes += kept_end->tensor.nbytes();
      largest = std::max(largest, kept_end->tensor.nbytes());
      if (++count > kMaxCount || bytes - largest > kMaxBytes) break;
    }
    entries_.erase(kept_end, entries_.end());
    entries_.push_front({key, stream, tensor});
  }

 private:
  static constexpr size_t kMaxCount = 128, kMaxBytes = size_t{128} << 20;
  struct Entry {
    ConstantKey key;
    void* stream;
    Tensor tensor;
  };
  std::mutex mutex_;
  std::list<Entry> entries_;
};

// Lengths that vary from call to call share a constant whose length is the next power of two.
Tensor prefix(const Tensor& tensor, int64_t count) {
  return tensor.numel() == count ? tensor : tensor.slice(0, 0, count);
}

int64_t rounded_up(int64_t count) { return std::bit_ceil(static_cast<uint64_t>(count)); }

}  // namespace

Tensor empty(IntArrayRef sizes, ScalarType dtype, const Tensor& beside) {
  return at::empty(sizes, at::TensorOptions(dtype).device(beside.device()));
}

Tensor plain(const Tensor& tensor) {
  if (!has_private_format(tensor)) return tensor;
  const c10::DeviceGuard guard(tensor.device());
  return at_npu::native::npu_format_cast(tensor, kFormatND);
}

Tensor cast(const Tensor& tensor, ScalarType dtype) {
  const Tensor source = plain(tensor);
  if (source.scalar_type() == dtype) return source;
  const Tensor result = empty(source.sizes(), dtype, source);
  const int64_t count = source.numel();
  const IntArrayRef sizes = source.dim() <= kMaxRank ? source.sizes() : IntArrayRef(count);
  aclnnCast(reshaped(source, sizes), data_type(dtype), reshaped(result, sizes));
  return result;
}

View reshaped(const Tensor& tensor, IntArrayRef sizes) {
  if (tensor.sizes() == sizes) return tensor;
  const auto strides = at::detail::computeStride(tensor.sizes(), tensor.strides(), at::DimVector(sizes));
  if (!strides) return reshaped(tensor.contiguous(), sizes);
  return {tensor, sizes, *strides, tensor.storage_offset()};
}

Tensor constant(const ConstantKey& key, const Tensor& beside, c10::function_ref<Tensor()> build) {
  static Constants& constants = *new Constants;  // never freed: at exit the allocator may be gone first
  const CurrentStream stream(beside.device());
  // A graph's tensors have no values until it is replayed, and it may outlive any that we keep.
  if (stream.is_capturing()) return build();
  Tensor tensor = constants.find(key, beside.device(), stream.handle());
  if (!tensor.defined()) constants.insert(key, stream.handle(), tensor = build());
  return tensor;
}

Tensor filled(int64_t count, double value, ScalarType dtype, const Tensor& beside) {
  ConstantKey key{"filled", dtype, {rounded_up(count)}};
  std::memcpy(&key.numbers[1], &value, sizeof value);
  return prefix(constant(key, beside, [&] { return empty(key.numbers[0], dtype, beside).fill_(value); }),
                count);
}

Tensor counting(int64_t count, ScalarType dtype, const Tensor& beside) {
  const int64_t length = rounded_up(count);
  const auto build = [&] { return at::arange(length, beside.options().dtype(dtype)); };
  return prefix(constant({"counting", dtype, {length}}, beside, build), count);
}

}  // namespace apex::ascend
