// Norms and scaling of lists of tensors.
#include <atomic>

#include "tensor_list.h"

namespace apex {
namespace {

template <class T>
double sum_of_squares(Stream<T> values, int64_t count) {
  constexpr int kSums = 4;  // enough to keep the multipliers busy
  constexpr int64_t kStep = kSums * kLanes, kBlock = 32 * kStep;
  double total = 0;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int64_t end = std::min(count, begin + kBlock);
    Vec sums[kSums] = {};
    const auto add = [&](int k, int64_t i, auto part) APEX_BODY {
      const Vec x = values.get(i, part);
      sums[k] += x * x;
    };
    int64_t i = begin;
    for (; i + kStep <= end; i += kStep)
      unrolled<kSums>([&](int k) APEX_BODY { add(k, i + k * kLanes, Full{}); });
    for_vectors(end - i, [&](int64_t j, auto part) APEX_BODY { add(0, i + j, part); });
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return total;
}

void multi_tensor_l2norm(const Sizes& sizes, const List& tensors, Buffer norms) {
  with_float_type(tensors[0].dtype, [&](auto type) {
    Chunks(sizes).norms<1>(1, norms.as<float>(), [&](const Chunk& chunk) {
      return std::array{sum_of_squares(Stream<decltype(type)>(tensors, chunk), chunk.count)};
    });
  });
}

// Returns whether every input is finite.
template <class From, class To>
bool scale(Stream<From> input, Stream<To> output, int64_t count, float factor) {
  Bits non_finite = {};
  for_vectors(count, [&](int64_t i, auto part) APEX_BODY {
    const Vec x = input.get(i, part);
    non_finite |= Bits(x - x);  // +0, or NaN
    output.set(i, x * factor, part);
  });
  return sum_lanes(Vec(non_finite)) == 0;
}

// Returns whether an input is infinite or NaN.
bool multi_tensor_scale(const Sizes& sizes, const List& inputs, const List& outputs, double factor) {
  std::atomic<bool> overflow = false;
  with_float_type(inputs[0].dtype, [&](auto from) {
    with_float_type(outputs[0].dtype, [&](auto to) {
      Chunks(sizes).for_each(1, [&](const Chunk& chunk) {
        if (!scale<decltype(from), decltype(to)>({inputs, chunk}, {outputs, chunk}, chunk.count, factor)) {
          overflow = true;
        }
      });
    });
  });
  return overflow;
}

APEX_KERNEL(multi_tensor_l2norm);
APEX_KERNEL(multi_tensor_scale);

}  // namespace
}  // namespace apex
