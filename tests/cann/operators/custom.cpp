// Stands in for a user's own Ascend C operator, installed under opp/vendors/.
#include "operators/operator.h"

namespace cann {

// out = activation(x * factors + bias + shift), with a factor per column.
ACLNN(custom, AffineCustom, const aclTensor* x, NULLABLE const aclTensor* biasOptional,
      const aclFloatArray* factors, double shift, char* activation, const aclTensor* out) {
  check_dtype({x}, kFloats);
  check_same_dtype(x, {biasOptional, out});
  check_shape({biasOptional, out}, x->shape, kTiling);
  REQUIRE(x->rank() && x->shape.back() == std::ssize(factors->values), kTiling,
          "x needs a factor per column");
  const std::string name = activation;
  REQUIRE(name == "none" || name == "relu", kTiling, "activation must be \"none\" or \"relu\"");
  return [=] {
    Tensor result = wide(x) * at::tensor(factors->values) + shift;
    if (biasOptional) result = result + wide(biasOptional);
    write_dense(out, name == "relu" ? result.relu() : result);
  };
}

}  // namespace cann
