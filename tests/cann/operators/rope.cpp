// Rotary embeddings (ops-transformer: posembedding/rotary_position_embedding and _grad).
#include <unistd.h>

#include "operators/operator.h"
#include "runtime/control.h"

namespace cann {

// Every other mode is taken for the rotation of halves.
constexpr int64_t kInterleaved = 1;

static Tensor quarter_turn(const Tensor& x, int64_t mode) {
  const int64_t axis = mode == kInterleaved ? -1 : -2;
  const auto halves = x.unflatten(-1, mode == kInterleaved ? Dims{-1, 2} : Dims{2, -1}).unbind(axis);
  return at::stack({-halves[1], halves[0]}, axis).flatten(-2);
}

static void check_rope(const aclTensor* x, const aclTensor* cos, const aclTensor* sin, Tensors others) {
  check_dtype({x}, kFloats);
  check_same_dtype(x, {cos, sin});
  check_same_dtype(x, others);
  check_base_format({x, cos, sin});
  check_base_format(others);
  check_rank({x, cos, sin}, 4, kTiling);
  check_shape({sin}, cos->shape, kTiling);
  const int64_t width = x->shape[3];
  REQUIRE(width % 2 == 0 && width <= 896, kTiling, "the last axis must be even and at most 896, not ", width);
  REQUIRE(cos->shape[3] == width, kTiling, "the tables must be as wide as ", name_of(x));
}

static void check_tables_broadcast(const aclTensor* x, const aclTensor* cos) {
  for (int axis = 0; axis < 3; ++axis)
    REQUIRE(cos->shape[axis] == 1 || cos->shape[axis] == x->shape[axis], kTiling, "tables of shape ",
            to_json(cos->shape), " do not fit ", to_json(x->shape));
}

// The shapes in which the kernel walks x and the first rows of the tables, without the last axis.
struct RopeLayout {
  Dims x, table;
};

// Tiling infers the layout from which axes differ. It never checks that the tables broadcast.
static RopeLayout guess_layout(const aclTensor* tensor, const aclTensor* cos) {
  const Dims &x = tensor->shape, &table = cos->shape;
  const bool differs[] = {x[0] != table[0], x[1] != table[1], x[2] != table[2]};
  const auto positions = [](int64_t before, int64_t count, int64_t after) {
    return RopeLayout{{before, count, after}, {1, count, 1}};
  };
  if (!differs[0] && !differs[1] && !differs[2]) return positions(1, x[0] * x[1] * x[2], 1);
  if (table[0] == 1 && table[1] == 1 && table[2] == 1)
    return positions(x[0] == 1 || x[1] == 1 || x[2] == 1 ? x[0] * x[1] * x[2] : 0, 1, 1);
  if (differs[0] && differs[1]) {
    const int64_t repeats = x[0] * x[1];
    const bool aligned = x[3] / 2 * element_type(tensor->dtype).bytes % 32 == 0;
    REQUIRE(
        aligned ? repeats <= 8 * x[2] : x[3] >= 80 || 2 * repeats <= (x[2] + kVectorCores - 1) / kVectorCores,
        kTiling, "the BNSD layout is refused when B * N is large next to S");
    return positions(repeats, x[2], 1);
  }
  if (differs[0] && differs[2]) return positions(x[0], x[1], x[2]);
  if (differs[1] && differs[2]) return positions(1, x[0], x[1] * x[2]);
  if (differs[0] && (table[1] == 1 || table[2] == 1)) return positions(x[0], x[1] * x[2], 1);
  if (differs[1] && table[2] == 1) return positions(1, x[0], x[1]);
  if (differs[2]) return positions(1, x[0] * x[1], x[2]);
  REQUIRE(differs[1], kTiling, "tables of shape ", to_json(table), " fit no layout of ", to_json(x));
  return {{x[0], x[1], x[2]}, {x[0], 1, x[2]}};
}

ACLNN(transformer, RotaryPositionEmbedding, const aclTensor* x, const aclTensor* cos, const aclTensor* sin,
      int64_t mode, aclTensor* out) {
  if (out->empty()) return {};
  check_rope(x, cos, sin, {out});
  if (mode == kInterleaved) check_tables_broadcast(x, cos);
  const RopeLayout layout = mode == kInterleaved ? RopeLayout{Dims(x->shape.begin(), x->shape.end() - 1),
                                                              Dims(cos->shape.begin(), cos->shape.end() - 1)}
                                                 : guess_layout(x, cos);
  return [=] {
    const int64_t width = x->shape[3];
    const auto walk = [&](const aclTensor* tensor, const Dims& shape) {
      return wide(tensor)
          .reshape({-1, width})
          .narrow(0, 0, product(shape))
          .view({shape[0], shape[1], shape[2], width});
    };
    const Tensor values = walk(x, layout.x);
    write_dense(out, values * walk(cos, layout.table) + quarter_turn(values, mode) * walk(sin, layout.table));
  };
}

// With a width that 64 divides, the gradient's kernel steps from one position's row to the next by a count of
// 32-byte blocks, which it keeps in 16 bits (op_kernel/rotate_half_grad.h).
static bool gap_overflows(const aclTensor* dy, const aclTensor* cos) {
  const Dims &x = dy->shape, &table = cos->shape;
  const int64_t rows = table[2] != 1 ? 1 : table[1] != 1 ? x[2] : x[1] * x[2];
  const int64_t gap = (rows - 1) * x[3] * element_type(dy->dtype).bytes / 32;
  return x[3] % 64 == 0 && cos->numel() > x[3] && gap > UINT16_MAX;
}

// The gradient's tiling fills one global (op_host/rope_half_grad_tiling.cpp), which threads overwrite.
static bool another_thread_tiled() {
  static std::atomic<int64_t> tilings;
  const int64_t ours = ++tilings;
  if (cann_shared.launch_delay_us) usleep(cann_shared.launch_delay_us);
  return tilings != ours;
}

ACLNN(transformer, RotaryPositionEmbeddingGrad, const aclTensor* dy, const aclTensor* cos,
      const aclTensor* sin, NULLABLE const aclTensor* xOptional, int64_t mode, const aclTensor* dxOut,
      const aclTensor* dcosOut, const aclTensor* dsinOut) {
  if (dxOut->empty() && dcosOut->empty() && dsinOut->empty()) return {};
  check_rope(dy, cos, sin, {xOptional, dxOut, dcosOut, dsinOut});
  check_tables_broadcast(dy, cos);
  const Dims &x = dy->shape, &table = cos->shape;
  const bool known_layout = x == table || (x[1] == table[1] && table[2] == 1) ||
                            (table[1] == 1 && x[2] == table[2] && (x[0] != table[0] || x[0] < x[2])) ||
                            (x[0] == table[0] && table[1] == 1 && table[2] == 1);
  REQUIRE(known_layout && !dy->empty(), kTiling, "tables of shape ", to_json(table), " fit no layout of ",
          to_json(x));
  REQUIRE(!xOptional || dy->numel() / cos->numel() <= 1024, kTiling,
          "with x given, B * N must be at most 1024");
  if (mode != kInterleaved && (gap_overflows(dy, cos) || another_thread_tiled()))
    return {};  // the outputs stay poisoned; a device computes on the wrong rows
  return [=] {
    const Tensor gradient = wide(dy);
    if (xOptional) {
      write_dense(dcosOut, (gradient * wide(xOptional)).sum_to_size(cos->shape));
      write_dense(dsinOut, (gradient * quarter_turn(wide(xOptional), mode)).sum_to_size(cos->shape));
    }
    write_dense(dxOut, gradient * wide(cos) - quarter_turn(gradient * wide(sin), mode));
  };
}

}  // namespace cann
