// What surrounds a dense layer's matrix products: the tanh form of GELU, and the gradient of the bias.
#include "elementary.h"
#include "parallel.h"
#include "rows.h"

namespace apex {
namespace {

// gelu(x) = x · sigmoid(x · (kLinear + kCubic · x²))
constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;

struct Sigmoid {
  Vec value, slope;
};

APEX_INLINE Sigmoid gate(Vec x) {
  const Vec decay = exp2_nonpositive(abs(x) * (-kLinear * kLog2E - kCubic * kLog2E * (x * x)));
  const Vec larger = 1 / (1 + decay), smaller = decay * larger;
  return {x < 0 ? smaller : larger, smaller * larger};
}

void gelu(Buffer input, int64_t count, Buffer output) {
  advise_huge_pages(output.data, count * size_of(output.dtype));
  with_float_type(input.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(count, 3, [&](int64_t begin, int64_t end) {
      const T* from = input.as<T>() + begin;
      T* to = output.as<T>() + begin;
      for_vectors(end - begin, [&](int64_t i, auto part) APEX_BODY {
        const Vec x = load(from + i, part);
        store(to + i, x * gate(x).value, part);
      });
    });
  });
}
APEX_KERNEL(gelu);

// Takes `grad` back through GELU into `grad_pre_gelu`, if there is a `pre_gelu`, and sums the result's rows
// into `grad_bias`, if there is one.
void epilogue_backward(const Tensor& grad, const Tensor& pre_gelu, Buffer grad_pre_gelu, Buffer grad_bias) {
  const Rows grad_rows(grad), input_rows(pre_gelu ? pre_gelu : grad);
  const int64_t count = grad_rows.count, width = grad_rows.columns.size;
  const int threads = thread_count(count, pre_gelu ? 4 * width : width / 2 + 1);
  ColumnSums sums(threads, width);
  if (pre_gelu) advise_huge_pages(grad_pre_gelu.data, count * width * size_of(grad.dtype));
  with_float_type(grad.dtype, [&](auto type) {
    using T = decltype(type);
    parallel(threads, count, [&](int thread, int64_t begin, int64_t end) {
      RowCursor grads(grad_rows, begin), inputs(input_rows, begin);
      for (int64_t row = begin; row < end; ++row) {
        const T* dy = grads.next<const T>();
        float* sum = sums.accumulator(thread, 1);
        if (!pre_gelu) {
          for_vectors(width, [&](int64_t i, auto part)
                                 APEX_BODY { store(sum + i, load(sum + i) + load(dy + i, part)); });
          continue;
        }
        const T* from = inputs.next<const T>();
        T* to = grad_pre_gelu.as<T>() + row * width;
        for_vectors(width, [&](int64_t i, auto part) APEX_BODY {
          const Vec x = load(from + i, part);
          const Sigmoid sigmoid = gate(x);
          const Vec dx =
              load(dy + i, part) * (sigmoid.value + sigmoid.slope * x * (kLinear + 3 * kCubic * (x * x)));
          store(to + i, dx, part);
          store(sum + i, load(sum + i) + dx);
        });
      }
    });
  });
  if (grad_bias) sums.write(grad_bias);
}
APEX_KERNEL(epilogue_backward);

}  // namespace
}  // namespace apex
