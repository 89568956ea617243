// MLA preprocess. apex/_backends/portable/mla.py states the same arithmetic in PyTorch.
#include "mla_projection.h"
#include "parallel.h"
#include "rope.h"

namespace apex::mla {
namespace {

constexpr int64_t kLatent = 512, kRope = 64, kNope = 128, kQueryRank = 1536;
constexpr int64_t kKv = kLatent + kRope, kDown = kKv + kQueryRank, kHead = kNope + kRope;

// Longer inputs go in batches, whose activations and sums stay in the cache.
constexpr int64_t kBatchTokens = 264;

// All but the caches are contiguous. The caches are [blocks, block size, strips, strip width].
struct Call {
  const Tensor& input;
  const std::vector<Buffer>&down, &up;
  Buffer gamma2, cos, sin;
  const Tensor &wuk, &cache, &rope_cache;
  Buffer slots, latent_scale, query_scales;
  QuantMode quant_mode;
  float epsilon;
  Buffer query, rope_query;
};

// Fills one slot of a cache.
template <class Element>
void write_row(const Tensor& cache, int64_t slot, const Element* from) {
  Element* row =
      cache.as<Element>() + slot / cache.size(1) * cache.stride(0) + slot % cache.size(1) * cache.stride(1);
  const Dim strips = cache.dim(2), columns = cache.dim(3);
  for (int64_t strip = 0; strip < strips.size; ++strip, row += strips.stride, from += columns.size) {
    if (columns.stride == 1) {
      std::copy_n(from, columns.size, row);
    } else {
      for (int64_t column = 0; column < columns.size; ++column) row[column * columns.stride] = from[column];
    }
  }
}

template <class T, class W>
class Preprocessor {
 public:
  Preprocessor(const Call& call, int64_t batch_tokens)
      : call_(call),
        hidden_(call.input.size(1)),
        heads_(call.wuk.size(0)),
        down_(call.down, {kDown, hidden_}, call.quant_mode, call.epsilon, batch_tokens),
        up_(call.up, {heads_ * kHead, kQueryRank}, call.quant_mode, call.epsilon, batch_tokens),
        compressed_(batch_tokens * kDown),
        angles_(batch_tokens) {}

  void run_batch(int64_t first, int64_t tokens) {
    first_ = first, tokens_ = tokens;
    parallel_for(tokens, hidden_, [&](int64_t begin, int64_t end) {
      const Scratch<float> normed(hidden_);
      for (int64_t token = begin; token < end; ++token) {
        down_.prepare(token, call_.input.as<T>() + (first + token) * hidden_, normed.get());
      }
    });
    parallel_for(kDown / 16, hidden_ * tokens, [&](int64_t begin, int64_t end) {
      const int64_t column = 16 * begin, columns = 16 * (end - begin);
      Worker worker(down_, 0, tokens);
      ReadPlan reads;
      worker.plan(column, columns, reads);
      worker.project(column, columns, reads, &compressed_[column], kDown);
    });
    parallel_for(tokens, 2 * kDown, [&](int64_t begin, int64_t end) {
      alignas(kCacheLine) float normed[kQueryRank];
      for (int64_t token = begin; token < end; ++token) {
        up_.prepare(token, &compressed_[token * kDown + kKv], normed);
        look_up_angles(token);
        write_key(token);
      }
    });
    // With more threads than heads, the tokens are shared out too.
    const int64_t shares = std::clamp<int64_t>(omp_get_max_threads() / heads_, 1, (tokens + 11) / 12);
    parallel_for(shares * heads_, kHead * kQueryRank, [&](int64_t begin, int64_t end) {
      for (int64_t share = begin / heads_; share * heads_ < end; ++share) {
        write_queries(tokens * share / shares, tokens * (share + 1) / shares,
                      std::max<int64_t>(begin - share * heads_, 0), std::min(end - share * heads_, heads_));
      }
    });
  }

 private:
  using Worker = typename Projection<T, W>::Worker;
  using WukLayout = TransposedLayout<T>;

  struct Angles {
    float own[kRope], partner[kRope];
  };

  void look_up_angles(int64_t token) {
    const T *cos = call_.cos.as<T>() + (first_ + token) * kRope,
            *sin = call_.sin.as<T>() + (first_ + token) * kRope;
    for (int64_t i = 0; i < kRope; i += kLanes) {
      store(angles_[token].own + i, load(cos + i));
      store(angles_[token].partner + i, i < kRope / 2 ? -load(sin + i) : load(sin + i));
    }
  }

  void rope(int64_t token, const T* from, T* to) const {
    rotate(from, angles_[token].own, angles_[token].partner, kRope / 2, to);
  }

  void write_key(int64_t token) const {
    const int32_t *slots = call_.slots.as<int32_t>() + first_, slot = slots[token];
    if (slot < 0 || slot >= call_.cache.size(0) * call_.cache.size(1)) return;
    if (std::find(slots + token + 1, slots + tokens_, slot) != slots + tokens_) return;  // the last one wins

    const T* from = &compressed_[token * kDown];
    T row[kKv];
    int8_t codes[kLatent];
    const bool quantised = bool(call_.latent_scale);
    const float per_step = quantised ? 1 / scalar<T>(call_.latent_scale) : 0;
    rms_norm(from, call_.gamma2.as<T>(), kLatent, call_.epsilon, [&](int64_t i, auto, Vec y) APEX_BODY {
      quantised ? store_integers(codes + i, to_int8(y * per_step)) : store(row + i, y);
    });
    rope(token, from + kLatent, row + kLatent);
    quantised ? write_row(call_.cache, slot, codes) : write_row(call_.cache, slot, row);
    if (call_.rope_cache) write_row(call_.rope_cache, slot, row + kLatent);
  }

  Matrix<WukLayout> wuk(int64_t head) const {
    const Strides strides = call_.wuk.dims.size() == 4 ? Strides{32 * kNope, 32} : Strides{32, 2 * kLatent};
    return {call_.wuk.data + head * kNope * kLatent * sizeof(T), {kLatent, kNope}, strides};
  }

  Blocking wuk_blocking(int64_t tokens) const {
    if (tokens > kFewTokens) return {{kLatent, kNope}, kLatent, false};
    return {wuk(0).columns_are_inner() ? Extent{kLatent, 16} : Extent{128, kNope}, kLatent, false};
  }

  // A few heads at a time, so that the up projection's result never leaves the cache.
  void write_queries(int64_t begin, int64_t end, int64_t first_head, int64_t end_head) const {
    const int64_t tokens = end - begin;
    Worker worker(up_, begin, end);
    const int64_t group = std::max<int64_t>(worker.band() / kHead, 1), pitch = group * kHead;
    const Scratch<T> projected(tokens * pitch);
    const ActivationRows<typename WukLayout::Activation> nope(tokens, kNope);
    Multiplier<WukLayout> absorber(nope.pointers(0, tokens), wuk_blocking(tokens));

    ReadPlan reads;
    for (int64_t first = first_head; first < end_head; first += group) {
      const int64_t heads = std::min(group, end_head - first);
      worker.plan(first * kHead, heads * kHead, reads);
      for (int64_t head = first; head < first + heads; ++head) absorber.plan(wuk(head), reads);
    }
    for (int64_t first = first_head; first < end_head; first += group) {
      const int64_t heads = std::min(group, end_head - first);
      worker.project(first * kHead, heads * kHead, reads, projected.get(), pitch);
      for (int64_t head = first; head < first + heads; ++head) {
        for (int64_t row = 0; row < tokens; ++row) {
          const T* from = &projected[row * pitch + (head - first) * kHead];
          convert(from, nope[row], kNope);
          write_rope_query(begin + row, head, from + kNope);
        }
        const float scale = call_.query_scales ? scalar<T>(call_.query_scales, head) : 0;
        const auto consume = [&](int64_t row, int64_t column, int64_t count, const float* sums) {
          write_query(begin + row, head, column, count, sums, scale);
        };
        absorber.multiply(wuk(head), reads, std::ref(consume));
      }
    }
  }

  void write_rope_query(int64_t token, int64_t head, const T* from) const {
    const int64_t row = (first_ + token) * heads_ + head;
    rope(token, from,
         call_.rope_query ? call_.rope_query.as<T>() + row * kRope
                          : call_.query.as<T>() + row * kKv + kLatent);
  }

  void write_query(int64_t token, int64_t head, int64_t column, int64_t count, const float* sums,
                   float scale) const {
    const int64_t at = ((first_ + token) * heads_ + head) * (call_.rope_query ? kLatent : kKv) + column;
    if (!call_.query_scales) return convert(sums, call_.query.as<T>() + at, count);
    int8_t* to = call_.query.as<int8_t>() + at;
    for (int64_t i = 0; i < count; i += kLanes) {
      store_integers(to + i, to_int8(rounded_to<T>(load(sums + i)) * scale));
    }
  }

  const Call& call_;
  int64_t hidden_, heads_, first_ = 0, tokens_ = 0;
  Projection<T, W> down_, up_;
  Scratch<T> compressed_;  // the down projection's result
  Scratch<Angles> angles_;
};

template <class T, class W>
void run(const Call& call) {
  const int64_t tokens = call.input.size(0), batches = (tokens + kBatchTokens - 1) / kBatchTokens;
  const int64_t batch_tokens = (tokens + batches - 1) / batches;
  Preprocessor<T, W> preprocessor(call, batch_tokens);
  for (int64_t first = 0; first < tokens; first += batch_tokens) {
    preprocessor.run_batch(first, std::min(batch_tokens, tokens - first));
  }
}

template <class T>
void run(const Call& call) {
  call.quant_mode == QuantMode::none ? run<T, T>(call) : run<T, int8_t>(call);
}

void mla_preprocess(const Tensor& input, const std::vector<Buffer>& down, const std::vector<Buffer>& up,
                    Buffer gamma2, Buffer cos, Buffer sin, const Tensor& wuk, Buffer slots,
                    Buffer latent_scale, Buffer query_scales, const Tensor& cache, const Tensor& rope_cache,
                    int64_t quant_mode, double epsilon, Buffer query, Buffer rope_query) {
  const Call call{input,
                  down,
                  up,
                  gamma2,
                  cos,
                  sin,
                  wuk,
                  cache,
                  rope_cache,
                  slots,
                  latent_scale,
                  query_scales,
                  QuantMode(quant_mode),
                  float(epsilon),
                  query,
                  rope_query};
  const int64_t rows = input.size(0) * wuk.size(0);
  advise_huge_pages(query.data, rows * (rope_query ? kLatent : kKv) * size_of(query.dtype));
  if (rope_query) advise_huge_pages(rope_query.data, rows * kRope * size_of(rope_query.dtype));
  input.dtype == DType::float16 ? run<Half>(call) : run<BFloat16>(call);
}
APEX_KERNEL(mla_preprocess);

#ifdef __AVX512F__
bool has_vnni() { return __builtin_cpu_supports("avx512vnni"); }
APEX_KERNEL(has_vnni);
#endif

}  // namespace
}  // namespace apex::mla
