// The steps of Adam, SGD and LAMB, each in one pass over its lists.
#include "tensor_list.h"

namespace apex {
namespace {

constexpr int64_t kCost = 4;

// Calls `body(streams...)` on a chunk of the lists, with the cheapest kind of Stream that reads them all.
template <class Body, class... Lists>
auto with_streams(const Chunk& chunk, const Body& body, const Lists&... lists) {
  const bool all_float32 = ((lists.dtype == DType::float32) && ...);
  return all_float32 ? body(Stream<float>(lists, chunk)...) : body(Stream<void>(lists, chunk)...);
}

// Skips a decay of 0, which would turn an infinite parameter into NaN.
APEX_INLINE Vec plus_decay(Vec value, Vec param, float decay) {
  return decay == 0 ? value : value + decay * param;
}

// The AdamRule of the portable back end.
struct AdamRule {
  explicit AdamRule(const std::vector<double>& numbers)
      : l2_decay(numbers.at(0)),
        beta1(numbers.at(1)),
        gain1(numbers.at(2)),
        beta2(numbers.at(3)),
        gain2(numbers.at(4)),
        eps(numbers.at(5)),
        decay(numbers.at(6)),
        unbias1(numbers.at(7)),
        unbias2(numbers.at(8)) {}

  APEX_INLINE Vec update(Vec param, Vec exp_avg, Vec exp_avg_sq) const {
    return plus_decay(unbias1 * exp_avg / (unbias2 * sqrt(exp_avg_sq) + eps), param, decay);
  }

  // Advances the moments at `i`, and returns the update.
  template <class S, class Part>
  APEX_INLINE Vec advance(Vec grad, Vec param, S exp_avg, S exp_avg_sq, int64_t i, Part part) const {
    grad = plus_decay(grad, param, l2_decay);
    const Vec first = beta1 * exp_avg.get(i, part) + gain1 * grad;
    const Vec second = beta2 * exp_avg_sq.get(i, part) + gain2 * grad * grad;
    exp_avg.set(i, first, part);
    exp_avg_sq.set(i, second, part);
    return update(param, first, second);
  }

  float l2_decay, beta1, gain1, beta2, gain2, eps, decay, unbias1, unbias2;
};

template <class S>
void adam(S grad, S param, S exp_avg, S exp_avg_sq, S copy, S unscaled, int64_t count, float inv_scale,
          float lr, AdamRule rule) {
  for_vectors(count, [&](int64_t i, auto part) APEX_BODY {
    const Vec g = grad.get(i, part) * inv_scale, p = param.get(i, part);
    const Vec stepped = p - lr * rule.advance(g, p, exp_avg, exp_avg_sq, i, part);
    param.set(i, stepped, part);
    if (copy) copy.set(i, stepped, part);
    if (unscaled) unscaled.set(i, g, part);
  });
}

void multi_tensor_adam(const Sizes& sizes, const List& grads, const List& params, const List& exp_avgs,
                       const List& exp_avg_sqs, const List& copies, const List& unscaled_grads,
                       double inv_scale, double lr, const std::vector<double>& numbers) {
  const AdamRule rule(numbers);
  Chunks(sizes).for_each(kCost, [&](const Chunk& chunk) {
    const auto run = [&](auto... streams) { adam(streams..., chunk.count, inv_scale, lr, rule); };
    with_streams(chunk, run, grads, params, exp_avgs, exp_avg_sqs, copies, unscaled_grads);
  });
}

// Returns the sums of squares of the parameter and of its update.
template <class S>
std::array<double, 2> lamb_moments(S grad, S param, S exp_avg, S exp_avg_sq, int64_t count, float inv_scale,
                                   AdamRule rule) {
  const auto squares = sum_vectors<2>(count, [&](int64_t i, auto part, auto& sums) APEX_BODY {
    const Vec p = param.get(i, part);
    const Vec update =
        keep(rule.advance(grad.get(i, part) * inv_scale, p, exp_avg, exp_avg_sq, i, part), part);
    sums[0] += p * p;
    sums[1] += update * update;
  });
  return {sum_lanes(squares[0]), sum_lanes(squares[1])};
}

void multi_tensor_lamb_moments(const Sizes& sizes, const List& grads, const List& params,
                               const List& exp_avgs, const List& exp_avg_sqs, Buffer norms, double inv_scale,
                               const std::vector<double>& numbers) {
  const AdamRule rule(numbers);
  Chunks(sizes).norms<2>(kCost, norms.as<float>(), [&](const Chunk& chunk) {
    const auto run = [&](auto... streams) { return lamb_moments(streams..., chunk.count, inv_scale, rule); };
    return with_streams(chunk, run, grads, params, exp_avgs, exp_avg_sqs);
  });
}

template <class S>
void lamb_update(S param, S exp_avg, S exp_avg_sq, int64_t count, float lr, AdamRule rule) {
  for_vectors(count, [&](int64_t i, auto part) APEX_BODY {
    const Vec p = param.get(i, part);
    param.set(i, p - lr * rule.update(p, exp_avg.get(i, part), exp_avg_sq.get(i, part)), part);
  });
}

void multi_tensor_lamb_update(const Sizes& sizes, const List& params, const List& exp_avgs,
                              const List& exp_avg_sqs, Buffer trust_ratios, double lr,
                              const std::vector<double>& numbers) {
  const AdamRule rule(numbers);
  Chunks(sizes).for_each(kCost, [&](const Chunk& chunk) {
    const float rate = trust_ratios ? lr * trust_ratios.as<float>()[chunk.row] : lr;
    const auto run = [&](auto... streams) { lamb_update(streams..., chunk.count, rate, rule); };
    with_streams(chunk, run, params, exp_avgs, exp_avg_sqs);
  });
}

struct SgdRule {
  float inv_scale, lr, momentum, gain, decay_before, decay_after;
  bool nesterov, first_run;
};

template <class S>
void sgd(S grad, S param, S buffer, S copy, int64_t count, SgdRule rule) {
  for_vectors(count, [&](int64_t i, auto part) APEX_BODY {
    const Vec p = param.get(i, part);
    Vec update = plus_decay(grad.get(i, part) * rule.inv_scale, p, rule.decay_before);
    if (buffer) {
      const Vec velocity = rule.first_run ? update : rule.momentum * buffer.get(i, part) + rule.gain * update;
      buffer.set(i, velocity, part);
      update = rule.nesterov ? update + rule.momentum * velocity : velocity;
    }
    const Vec stepped = p - rule.lr * plus_decay(update, p, rule.decay_after);
    param.set(i, stepped, part);
    if (copy) copy.set(i, stepped, part);
  });
}

void multi_tensor_sgd(const Sizes& sizes, const List& grads, const List& params, const List& momentum_buffers,
                      const List& copies, double inv_scale, double lr, double momentum, double dampening,
                      double weight_decay, bool nesterov, bool first_run, bool decay_after_momentum) {
  SgdRule rule = {float(inv_scale), float(lr), float(momentum), float(1 - dampening), 0, 0,
                  nesterov,         first_run};
  (decay_after_momentum ? rule.decay_after : rule.decay_before) = weight_decay;
  Chunks(sizes).for_each(kCost, [&](const Chunk& chunk) {
    const auto run = [&](auto... streams) { sgd(streams..., chunk.count, rule); };
    with_streams(chunk, run, grads, params, momentum_buffers, copies);
  });
}

APEX_KERNEL(multi_tensor_adam);
APEX_KERNEL(multi_tensor_lamb_moments);
APEX_KERNEL(multi_tensor_lamb_update);
APEX_KERNEL(multi_tensor_sgd);

}  // namespace
}  // namespace apex
