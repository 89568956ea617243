// main_grad += gradᵀ · input, from bfloat16 factors into float32.
//
// torch's own product would round to bfloat16, and widening the factors first gives up the dot-product
// instruction. So this kernel exists only where that instruction does.
#ifdef __AVX512BF16__

#include "memory.h"
#include "parallel.h"
#include "simd.h"

namespace apex {
namespace {

// A tile of main_grad fills the registers: kTileOuts rows of kTileVectors vectors.
constexpr int kTileOuts = 6, kTileVectors = 4, kTileIns = kTileVectors * kLanes;
// A strip of grad and a block of input, each of kRows rows, stay in the second-level cache.
constexpr int kStripVectors = 6, kStripOuts = kStripVectors * kLanes;
constexpr int64_t kBlockIns = 8 * kTileIns, kRows = 512;
static_assert(kStripOuts % kTileOuts == 0);

constexpr int64_t divide_up(int64_t count, int64_t step) { return (count + step - 1) / step; }

// The lanes of a vector that starts `remaining` elements before the end of its row.
APEX_INLINE Tail lanes_within(int64_t remaining) { return {int(std::clamp<int64_t>(remaining, 0, kLanes))}; }

// Copies part of a matrix into panels of `vectors` vectors across. A lane holds one column of two adjacent
// rows, as the instruction wants them. Whatever lies outside the matrix is zero.
template <int vectors>
void pack(const Tensor& matrix, int64_t top, int64_t rows, int64_t left, int64_t panels, Bits* packed) {
  const int64_t pairs = divide_up(rows, 2), stride = matrix.stride(0);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const BFloat16* row = matrix.as<BFloat16>() + (top + 2 * pair) * stride;
    const bool has_second = 2 * pair + 1 < rows;
    for (int64_t panel = 0; panel < panels; ++panel) {
      unrolled<vectors>([&](int v) APEX_BODY {
        const int64_t column = left + (panel * vectors + v) * kLanes;
        const Tail part = lanes_within(matrix.size(1) - column);
        if (v % 2 == 0) {
          prefetch(row + column, 8 * stride * sizeof(BFloat16));
          prefetch(row + column, 9 * stride * sizeof(BFloat16));
        }
        const Bits second = Bits(load(row + stride + column, has_second ? part : Tail{0}));
        packed[(panel * pairs + pair) * vectors + v] = Bits(load(row + column, part)) >> 16 | second;
      });
    }
  }
}

// Adds one tile, of which `outs` rows and `ins` columns lie inside main_grad.
void add_tile(const uint32_t* grad, const Bits* input, int64_t pairs, float* total, int64_t stride,
              int64_t outs, int64_t ins) {
  Vec sums[kTileOuts][kTileVectors] = {};
  unrolled<kTileOuts>([&](int out) APEX_BODY {
    unrolled<kTileVectors>([&](int v)
                               APEX_BODY { prefetch(total, (out * stride + v * kLanes) * sizeof(float)); });
  });
  for (int64_t pair = 0; pair < pairs; ++pair, grad += kStripOuts, input += kTileVectors) {
    unrolled<kTileOuts>([&](int out) APEX_BODY {
      const Bits factor = Bits{} + grad[out];
      unrolled<kTileVectors>([&](int v) APEX_BODY {
        sums[out][v] = _mm512_dpbf16_ps(sums[out][v], __m512bh(factor), __m512bh(input[v]));
      });
    });
  }
  unrolled<kTileOuts>([&](int out) APEX_BODY {
    unrolled<kTileVectors>([&](int v) APEX_BODY {
      const Tail part = lanes_within(out < outs ? ins - v * kLanes : 0);
      float* at = total + out * stride + v * kLanes;
      store(at, load(at, part) + sums[out][v], part);
    });
  });
}

// `main_grad` is contiguous, and so is each row of the factors.
void accumulate_weight_grad(const Buffer& main_grad, const Tensor& grad, const Tensor& input) {
  const int64_t all_rows = grad.size(0), outs = grad.size(1), ins = input.size(1);
  const int64_t strips = divide_up(outs, kStripOuts), blocks = divide_up(ins, kBlockIns);
  // Blocks are equally wide, give or take a panel, so that threads with as many units finish together.
  const auto block_start = [&](int64_t block) {
    return block * divide_up(ins, kTileIns) / blocks * kTileIns;
  };
  const int64_t cost = all_rows * kStripOuts * std::min(ins, kBlockIns) / 32;
  // A unit of work is one strip of one block. A thread's units mostly share a block, which it packs once.
  parallel_for(blocks * strips, cost, [&](int64_t begin, int64_t end) {
    const int64_t most_pairs = divide_up(std::min(all_rows, kRows), 2);
    const Scratch<Bits> strip(most_pairs * kStripVectors), block(most_pairs * kBlockIns / kLanes);
    for (int64_t top = 0; top < all_rows; top += kRows) {
      const int64_t rows = std::min(kRows, all_rows - top), pairs = divide_up(rows, 2);
      for (int64_t unit = begin; unit < end; ++unit) {
        const int64_t first_in = block_start(unit / strips), first_out = unit % strips * kStripOuts;
        const int64_t panels = (block_start(unit / strips + 1) - first_in) / kTileIns;
        if (unit == begin || first_out == 0)
          pack<kTileVectors>(input, top, rows, first_in, panels, block.get());
        pack<kStripVectors>(grad, top, rows, first_out, 1, strip.get());
        for (int64_t out = first_out; out < std::min(outs, first_out + kStripOuts); out += kTileOuts) {
          for (int64_t panel = 0; panel < panels; ++panel) {
            const int64_t in = first_in + panel * kTileIns;
            add_tile(reinterpret_cast<const uint32_t*>(strip.get()) + (out - first_out),
                     block.get() + panel * pairs * kTileVectors, pairs,
                     main_grad.as<float>() + out * ins + in, ins, outs - out, ins - in);
          }
        }
      }
    }
  });
}
APEX_KERNEL(accumulate_weight_grad);

}  // namespace
}  // namespace apex

#endif
