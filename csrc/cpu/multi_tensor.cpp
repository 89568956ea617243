// Norms and scaling of lists of tensors.
#include <atomic>

#include "tensor_list.h"

namespace apex {
namespace {

constexpr int kQuarters = 4;

// Like `for_vectors`, but walks the range's quarters side by side, since a core fetches several distant
// streams faster than one. Calls `body(quarter, i, part)`, and `pause()` now and then and at the end.
template <class Body, class Pause>
APEX_INLINE void for_vectors_in_quarters(int64_t count, Body&& body, Pause&& pause) {
  constexpr int64_t kStretch = 32 * kLanes;
  const int64_t length = count / (kQuarters * kLanes) * kLanes;
  for (int64_t begin = 0; begin < length; begin += kStretch) {
    if (begin) pause();
    for (int64_t i = begin, end = std::min(length, begin + kStretch); i < end; i += kLanes) {
      unrolled<kQuarters>([&](int k) APEX_BODY { body(k, k * length + i, Full{}); });
    }
  }
  const int64_t done = kQuarters * length;
  for_vectors(count - done, [&](int64_t i, auto part) APEX_BODY { body(0, done + i, part); });
  pause();
}

template <class T>
double sum_of_squares(Stream<T> values, int64_t count) {
  double total = 0;
  std::array<Vec, kQuarters> sums{};
  const auto add = [&](int k, int64_t i, auto part) APEX_BODY {
    const Vec x = values.get(i, part);
    sums[k] += x * x;
  };
  for_vectors_in_quarters(count, add, [&]() APEX_BODY {
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    unrolled<kQuarters>([&](int k) APEX_BODY { sums[k] = Vec{}; });
  });
  return total;
}

void multi_tensor_l2norm(const Sizes& sizes, const List& tensors, Buffer norms) {
  with_float_type(tensors.dtype, [&](auto type) {
    Chunks(sizes).norms<1>(1, norms.as<float>(), [&](const Chunk& chunk) {
      return std::array{sum_of_squares(Stream<decltype(type)>(tensors, chunk), chunk.count)};
    });
  });
}

// Returns whether every input is finite.
template <class From, class To>
bool scale(Stream<From> input, Stream<To> output, int64_t count, float factor) {
  Bits non_finite = {};
  const auto body = [&](int, int64_t i, auto part) APEX_BODY {
    const Vec x = input.get(i, part);
    non_finite |= Bits(x - x);  // +0, or NaN
    output.set(i, x * factor, part);
  };
  for_vectors_in_quarters(count, body, [] {});
  return sum_lanes(Vec(non_finite)) == 0;
}

// Returns whether an input is infinite or NaN.
bool multi_tensor_scale(const Sizes& sizes, const List& inputs, const List& outputs, double factor) {
  std::atomic<bool> overflow = false;
  with_float_type(inputs.dtype, [&](auto from) {
    with_float_type(outputs.dtype, [&](auto to) {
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
