// Operators that select, join or generate elements (ops-nn: index/; ops-math: math/, conversion/).
#include "operators/operator.h"

namespace cann {

// Neither phase checks the indices. Here one out of range fails the launch; on a device it reads other
// memory.
ACLNN(nn, IndexSelect, const aclTensor* self, int64_t dim, const aclTensor* index, aclTensor* out) {
  check_dtype({self}, kEvery);
  check_dtype({index}, kIndices);
  check_same_dtype(self, {out});
  check_base_format({self, index, out});
  REQUIRE(index->rank() <= 1, kInvalid, "index has more than one dimension");
  const int64_t axis = check_axis(self, dim);
  if (self->empty() || index->empty()) return {};
  Dims shape = self->shape;
  if (self->rank()) shape[axis] = index->numel();
  check_shape({out}, shape);
  return [=] { write(out, read(self).index_select(axis, read(index))); };
}

ACLNN(math, SearchSorted, const aclTensor* sortedSequence, const aclTensor* self, const bool outInt32,
      const bool right, NULLABLE const aclTensor* sorter, aclTensor* out) {
  check_dtype({sortedSequence, self}, kIntegers | kHalf | kFloat | kDouble);
  check_dtype({out}, outInt32 ? kInt : kLong);
  check_dtype({sorter}, kLong);
  check_shape({sorter}, sortedSequence->shape);
  check_shape({out}, self->shape);
  const auto leading = [](const aclTensor* tensor) {
    return Dims(tensor->shape.begin(), tensor->shape.end() - 1);
  };
  REQUIRE(sortedSequence->rank() == 1 ||
              (sortedSequence->rank() && self->rank() && leading(self) == leading(sortedSequence)),
          kInvalid, "sortedSequence must have one dimension, or the leading dimensions of self");
  return [=] {
    const auto promoted = at::promoteTypes(type(sortedSequence), type(self));
    const auto order = sorter ? std::optional(read(sorter).contiguous()) : std::nullopt;
    write(out, at::searchsorted(read(sortedSequence, promoted).contiguous(),
                                read(self, promoted).contiguous(), outInt32, right, {}, order));
  };
}

ACLNN(math, Arange, const aclScalar* start, const aclScalar* end, const aclScalar* step, aclTensor* out) {
  check_dtype({out}, kFloats | kDouble | kIndices);
  const PlainDispatch plain;
  const double first = number(start).toDouble(), last = number(end).toDouble(),
               stride = number(step).toDouble();
  REQUIRE(stride != 0, kInvalid, "step must not be 0");
  REQUIRE(stride > 0 ? first <= last : first >= last, kInvalid,
          "the bounds do not agree with the sign of step");
  return [=] { write(out, at::arange(out->numel(), kDouble).mul(stride).add(first).view(out->shape)); };
}

#define TRIANGLE(Name, function)                                               \
  ACLNN(math, Name, const aclTensor* self, int64_t diagonal, aclTensor* out) { \
    check_dtype({self}, kEvery);                                               \
    check_same_dtype(self, {out});                                             \
    check_base_format({self, out});                                            \
    REQUIRE(self->rank() >= 2, kInvalid, "self has fewer than 2 dimensions");  \
    check_shape({out}, self->shape);                                           \
    return [=] { write(out, function(read(self), diagonal)); };                \
  }                                                                            \
  ACLNN(math, Inplace##Name, aclTensor* selfRef, int64_t diagonal) {           \
    return plan_##Name(selfRef, diagonal, selfRef);                            \
  }

TRIANGLE(Triu, at::triu)
TRIANGLE(Tril, at::tril)

ACLNN(math, Cat, const aclTensorList* tensors, int64_t dim, aclTensor* out) {
  std::vector<const aclTensor*> parts;
  for (auto* tensor : tensors->values) {
    check_dtype({tensor, out}, kCommon);
    check_base_format({tensor, out});
    check_castable(type(tensor), out);
    if (tensor->shape != Dims{0}) parts.push_back(tensor);
  }
  if (parts.empty()) return {};
  const int64_t axis = check_axis(parts[0], dim);
  REQUIRE(parts[0]->rank(), kInvalid, "tensors without dimensions cannot be joined");
  Dims shape = parts[0]->shape;
  int64_t joined = 0;
  for (auto* part : parts) {
    check_rank({part}, shape.size());
    joined += shape[axis] = part->shape[axis];
    check_shape({part}, shape);
  }
  shape[axis] = joined;
  check_view_copy(out, shape);
  return [=] {
    std::vector<Tensor> values;
    for (auto* part : parts) values.push_back(read(part));
    write(out, at::cat(values, axis));
  };
}

}  // namespace cann
