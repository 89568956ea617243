// ATB's MlaPreprocess: the checks of src/ops/ops_infer/mla_preprocess and ops_configs/atb_ops_info.ini, and
// the arithmetic of its native kernels. It acts as an ATB that cannot load aclnnMlaPreprocess, so the hidden
// size is 7168.
#include "atb/atb.h"
#include "operators/operator.h"

namespace cann::mla {

using atb::Context, atb::Operation;
using enum atb::Status;

constexpr int64_t kHidden = 7168, kLatent = 512, kRope = 64, kNope = 128, kQueryRank = 1536;
constexpr int64_t kDown = kLatent + kRope + kQueryRank;
constexpr double kEpsilon = 1e-6;  // the epsilon argument is not used
enum CacheMode { kKvCache, kSplit, kInt8Nz, kNz };
enum QuantMode { kPerTensor, kPerToken };

// What ATB takes from a descriptor: neither strides nor storage shape. An absent tensor has no dimensions.
struct Buffer {
  Buffer(const char* name = "", const aclTensor* tensor = nullptr) : name(name) {
    if (tensor) shape = tensor->shape, dtype = type(tensor), format = tensor->format, data = tensor->data();
  }

  // The kernels index memory by the sizes that they expect, whatever the shape and dtype say.
  Tensor as(const Dims& expected, at::ScalarType expected_type) const {
    const int64_t bytes = product(expected) * at::elementSize(expected_type);
    REQUIRE(bytes <= product(shape) * int64_t(at::elementSize(dtype)), kKernelFault,
            "the kernel reaches beyond ", name);
    check_device_memory(name, data, bytes);
    return at::from_blob(data, expected, expected_type);
  }

  std::string name;
  Dims shape;
  at::ScalarType dtype = kFloat;
  int format = kND;
  char* data = nullptr;
};

struct Projection {
  Buffer gamma, beta, scale, offset, weight, descale, bias;
};

struct Call {
  int cache_mode, quant_mode;
  Buffer input;
  Projection down, up;
  Buffer gamma2, cos, sin, wuk, cache, rope_cache, slots, cache_scale, query_scale;
  Buffer query_out, cache_out, rope_query_out, rope_cache_out;

  bool nz_cache() const { return cache_mode == kInt8Nz || cache_mode == kNz; }
  int64_t tokens() const { return input.shape[0]; }
  int64_t heads() const { return wuk.shape[0]; }
  int64_t block_size() const { return cache.shape.size() > 2 ? cache.shape[nz_cache() ? 2 : 1] : 0; }
};

// Checks

static void check_dtypes_and_formats(const Call& call) {
  struct Expected {
    const Buffer& buffer;
    at::ScalarType dtype;
    int format = kND;
  };
  const auto dtype = call.input.dtype == kBFloat16 ? kBFloat16 : kHalf;
  const bool per_tensor = call.quant_mode == kPerTensor, int8_cache = call.cache_mode == kInt8Nz;
  const auto latent_type = int8_cache ? kChar : dtype;
  const int cache_format = call.nz_cache() ? kNZ : kND;
  std::vector<Expected> table = {{call.input, dtype},
                                 {call.gamma2, dtype},
                                 {call.cos, dtype},
                                 {call.sin, dtype},
                                 {call.wuk, dtype, call.wuk.format == kNZ ? kNZ : kND},
                                 {call.slots, kInt},
                                 {call.cache, latent_type, cache_format},
                                 {call.cache_out, latent_type, cache_format},
                                 {call.query_out, latent_type}};
  const auto expect = [&](std::initializer_list<Expected> more) {
    for (const auto& row : more) table.push_back(row);
  };
  for (const Projection* stage : {&call.down, &call.up}) {
    expect({{stage->gamma, dtype}, {stage->beta, dtype}, {stage->weight, kChar, kNZ}});
    expect({{stage->descale, per_tensor && dtype == kHalf ? kLong : kFloat}});
    if (per_tensor) expect({{stage->scale, dtype}, {stage->offset, kChar}, {stage->bias, kInt}});
  }
  if (call.cache_mode != kKvCache)
    expect({{call.rope_cache, dtype, cache_format},
            {call.rope_cache_out, dtype, cache_format},
            {call.rope_query_out, dtype}});
  // Per token, the table demands fp16 even of bf16 calls, whose kernel then reads the bytes as bf16.
  if (int8_cache)
    expect({{call.cache_scale, per_tensor ? dtype : kHalf}, {call.query_scale, per_tensor ? dtype : kHalf}});

  for (const auto& row : table) {
    REQUIRE(!row.buffer.shape.empty(), kInvalidTensorDim, row.buffer.name,
            " is missing or has no dimensions");
    REQUIRE(product(row.buffer.shape), kInvalidTensorSize, row.buffer.name, " is empty");
  }
  for (const auto& [buffer, expected_type, format] : table)
    REQUIRE(buffer.dtype == expected_type && buffer.format == format, kIniMismatch, buffer.name, " must be ",
            expected_type, " in format ", format, ", not ", buffer.dtype, " in format ", buffer.format);
}

static void check_dims(const Buffer& buffer, const Dims& shape) {
  REQUIRE(buffer.shape == shape, buffer.shape.size() == shape.size() ? kInvalidTensorDim : kInvalidDimNum,
          buffer.name, " has shape ", to_json(buffer.shape), ", not ", to_json(shape));
}

// Weights, biases, the int8 cache's scales and the outputs of the NZ modes go unchecked.
static void check_shapes(const Call& call) {
  const int64_t tokens = call.tokens(), heads = call.heads(), block = call.block_size();
  REQUIRE(tokens <= 1024, kInvalidTensorDim, "there are more than 1024 tokens");
  REQUIRE(call.nz_cache() ? block == 128 : block > 0 && (block <= 128 || block == 256), kInvalidTensorDim,
          "the block size cannot be ", block);
  REQUIRE(call.input.shape == (Dims{tokens, kHidden}),
          call.quant_mode == kPerTensor ? kInvalidDimNum : kInvalidParam,
          "input must have shape [tokens, 7168]");
  for (const auto& [stage, in, out] :
       {std::tuple(&call.down, kHidden, kDown), std::tuple(&call.up, kQueryRank, heads * (kNope + kRope))}) {
    check_dims(stage->gamma, {in});
    check_dims(stage->beta, {in});
    check_dims(stage->descale, {out});
    if (call.quant_mode == kPerTensor) check_dims(stage->scale, {1}), check_dims(stage->offset, {1});
  }
  check_dims(call.gamma2, {kLatent});
  check_dims(call.cos, {tokens, kRope});
  check_dims(call.sin, {tokens, kRope});
  check_dims(call.slots, {tokens});
  if (call.cache_mode == kKvCache) {
    check_dims(call.query_out, {tokens, heads, kLatent + kRope});
    REQUIRE(call.cache_out.shape.size() == 4, kInvalidDimNum, "kvCacheOut0 must have 4 dimensions");
    check_dims(call.cache_out, call.cache.shape);
  } else if (call.cache_mode == kSplit) {
    check_dims(call.query_out, {tokens, heads, kLatent});
    check_dims(call.rope_query_out, {tokens, heads, kRope});
    check_dims(call.cache_out, {call.cache.shape[0], block, 1, kLatent});
    check_dims(call.rope_cache_out, {call.cache.shape[0], block, 1, kRope});
  }
}

// Arithmetic

static Tensor normalize(const Tensor& x, const Tensor& gamma) {
  const Tensor values = x.to(kFloat);
  return values / (values.square().mean(-1, true) + kEpsilon).sqrt() * gamma.to(kFloat);
}

// By way of fp16, whatever the input's dtype.
static Tensor to_int8(const Tensor& x) {
  return x.to(kHalf).to(kFloat).clamp(-128, 127).round().nan_to_num().to(kChar);
}

static Tensor project(const Call& call, const Projection& stage, const Tensor& x, int64_t outputs) {
  const auto dtype = call.input.dtype;
  const int64_t inputs = x.size(1);
  const Tensor y = normalize(x, stage.gamma.as({inputs}, dtype)) + stage.beta.as({inputs}, dtype).to(kFloat);
  const Tensor weight =
      stage.weight.as({inputs / 32, outputs, 32}, kChar).transpose(0, 1).reshape({outputs, inputs});
  // An int64 scale holds the bits of a float in its low half.
  const Tensor descale = stage.descale.dtype == kLong ? stage.descale.as({outputs, 2}, kFloat).select(1, 0)
                                                      : stage.descale.as({outputs}, kFloat);
  // at::_int_mm can saturate on CPUs without VNNI. fp32 is exact over 512 products of int8.
  const auto times_weight = [&](const Tensor& codes) {
    Tensor sum = at::zeros({x.size(0), outputs}, kInt);
    for (int64_t start = 0; start < inputs; start += 512)
      sum += codes.narrow(1, start, 512).to(kFloat).mm(weight.narrow(1, start, 512).to(kFloat).t()).to(kInt);
    return sum;
  };
  if (call.quant_mode == kPerToken) {
    const Tensor scale = y.abs().amax(-1, true) / 127;
    return (times_weight(to_int8(y * scale.reciprocal())).to(kFloat) * descale * scale).to(dtype);
  }
  const Tensor codes = to_int8(y * stage.scale.as({1}, dtype).to(kFloat).reciprocal() +
                               stage.offset.as({1}, kChar).to(kFloat));
  return ((times_weight(codes) + stage.bias.as({outputs}, kInt)).to(kFloat) * descale).to(dtype);
}

// x is [tokens, heads, 64].
static Tensor rotate(const Call& call, const Tensor& x) {
  const auto table = [&](const Buffer& buffer) {
    return buffer.as({call.tokens(), 1, kRope}, call.input.dtype).to(kFloat);
  };
  const auto halves = x.to(kFloat).chunk(2, -1);
  return (x.to(kFloat) * table(call.cos) + at::cat({-halves[1], halves[0]}, -1) * table(call.sin))
      .to(x.scalar_type());
}

// ATB checks no slot, and a device would write outside the cache. Here that fails the launch.
static void scatter(const Call& call, const Buffer& cache, const Tensor& rows) {
  const int64_t width = rows.size(1), block = call.block_size(),
                blocks = product(cache.shape) / (block * width);
  const int64_t c0 = call.nz_cache() ? 32 / rows.element_size() : width;
  const Tensor cells = cache.as({blocks, width / c0, block, c0}, rows.scalar_type());
  const int32_t* slots = call.slots.as({call.tokens()}, kInt).const_data_ptr<int32_t>();
  for (int64_t token = 0; token < call.tokens(); ++token) {
    const int64_t slot = slots[token];
    if (slot == -1) continue;
    REQUIRE(0 <= slot && slot < blocks * block, kKernelFault, "slot ", slot, " lies outside ", cache.name,
            ", and ATB does not check");
    cells[slot / block].select(1, slot % block).copy_(rows[token].view({-1, c0}));
  }
}

static void compute(const Call& call) {
  const auto dtype = call.input.dtype;
  const int64_t tokens = call.tokens(), heads = call.heads();
  const auto down = project(call, call.down, call.input.as({tokens, kHidden}, dtype), kDown)
                        .split_with_sizes({kLatent, kRope, kQueryRank}, 1);
  const auto query = project(call, call.up, down[2], heads * (kNope + kRope))
                         .view({tokens, heads, -1})
                         .split_with_sizes({kNope, kRope}, 2);
  const Tensor wuk = call.wuk.format == kNZ
                         ? call.wuk.as({heads, kLatent / 16, kNope, 16}, dtype).transpose(1, 2).flatten(2)
                         : call.wuk.as({heads, kNope, kLatent}, dtype);
  Tensor query_nope = query[0].transpose(0, 1).to(kFloat).bmm(wuk.to(kFloat)).transpose(0, 1).to(dtype);
  Tensor latent = normalize(down[0], call.gamma2.as({kLatent}, dtype));
  if (call.cache_mode == kInt8Nz) {
    query_nope = to_int8(query_nope.to(kFloat) * call.query_scale.as({heads, 1}, dtype).to(kFloat));
    latent = to_int8(latent * call.cache_scale.as({1}, dtype).to(kFloat).reciprocal());
  } else {
    latent = latent.to(dtype);
  }
  const Tensor query_rope = rotate(call, query[1]), key_rope = rotate(call, down[1].unsqueeze(1)).squeeze(1);

  const auto store = [](const Buffer& out, const Tensor& result) {
    out.as(result.sizes().vec(), result.scalar_type()).copy_(result);
  };
  if (call.cache_mode == kKvCache) {
    store(call.query_out, at::cat({query_nope, query_rope}, 2));
    scatter(call, call.cache_out, at::cat({latent, key_rope}, 1));
  } else {
    store(call.query_out, query_nope);
    store(call.rope_query_out, query_rope);
    scatter(call, call.cache_out, latent);
    scatter(call, call.rope_cache_out, key_rope);
  }
}

// Entry points

#define MLA_ARGUMENTS                                                                                       \
  input, gamma0, beta0, quantScale0, quantOffset0, wdqkv, deScale0, bias0, gamma1, beta1, quantScale1,      \
      quantOffset1, wuq, deScale1, bias1, gamma2, cos, sin, wuk, kvCache, kvCacheRope, slotmapping,         \
      ctkvScale, qNopeScale, wdqDim, qRopeDim, kRopeDim, epsilon, qRotaryCoeff, kRotaryCoeff, transposeWdq, \
      transposeWuq, transposeWuk, cacheMode, quantMode, qOut0, kvCacheOut0, qOut1, kvCacheOut1
#define QUOTE(...) #__VA_ARGS__
#define NAMES(...) QUOTE(__VA_ARGS__)
#define NAMED(tensor) Buffer(#tensor, tensor)

using T = const aclTensor*;

static int setup(T input, T gamma0, T beta0, T quantScale0, T quantOffset0, T wdqkv, T deScale0, T bias0,
                 T gamma1, T beta1, T quantScale1, T quantOffset1, T wuq, T deScale1, T bias1, T gamma2,
                 T cos, T sin, T wuk, T kvCache, T kvCacheRope, T slotmapping, T ctkvScale, T qNopeScale,
                 uint32_t wdqDim, uint32_t qRopeDim, uint32_t kRopeDim, float epsilon, uint32_t qRotaryCoeff,
                 uint32_t kRotaryCoeff, bool transposeWdq, bool transposeWuq, bool transposeWuk,
                 uint8_t cacheMode, uint16_t quantMode, T qOut0, T kvCacheOut0, T qOut1, T kvCacheOut1,
                 uint64_t* workspaceSize, Operation** op, Context* context) {
  const Arguments arguments = {MLA_ARGUMENTS};
  const int status = guarded("AtbMLAPreprocessGetWorkspaceSize", [&] {
    REQUIRE(op, kInvalidOperationAddress, "op is null");
    if (!*op) {
      REQUIRE(cacheMode <= kNz && quantMode <= kPerToken, kInvalidParam,
              "cacheMode must be 0 to 3, and quantMode 0 or 1");
      *op = new Operation(cacheMode, quantMode);  // the caller's to destroy, even if the rest fails
    }
    throw_injected_fault("AtbMLAPreprocessGetWorkspaceSize");
    REQUIRE(context, kInvalidParam, "context is null");
    // This call's modes pick the tensors that are passed on. The operation keeps the modes that it was made
    // with.
    if (quantMode != kPerTensor)
      quantScale0 = quantOffset0 = bias0 = quantScale1 = quantOffset1 = bias1 = nullptr;
    if (cacheMode != kInt8Nz) ctkvScale = qNopeScale = nullptr;
    if (cacheMode == kKvCache) kvCacheRope = qOut1 = kvCacheOut1 = nullptr;
    Operation& operation = **op;
    if (cann_shared.skip_kernels) {
      operation.kernel = [] {};
    } else {
      const Call call{operation.cache_mode,
                      operation.quant_mode,
                      NAMED(input),
                      {NAMED(gamma0), NAMED(beta0), NAMED(quantScale0), NAMED(quantOffset0), NAMED(wdqkv),
                       NAMED(deScale0), NAMED(bias0)},
                      {NAMED(gamma1), NAMED(beta1), NAMED(quantScale1), NAMED(quantOffset1), NAMED(wuq),
                       NAMED(deScale1), NAMED(bias1)},
                      NAMED(gamma2),
                      NAMED(cos),
                      NAMED(sin),
                      NAMED(wuk),
                      NAMED(kvCache),
                      NAMED(kvCacheRope),
                      NAMED(slotmapping),
                      NAMED(ctkvScale),
                      NAMED(qNopeScale),
                      NAMED(qOut0),
                      NAMED(kvCacheOut0),
                      NAMED(qOut1),
                      NAMED(kvCacheOut1)};
      check_dtypes_and_formats(call);
      check_shapes(call);
      operation.kernel = on_cpu([call] { compute(call); });
    }
    operation.context = context;
    *workspaceSize = operation.workspace_size = workspace_bytes(1 << 16);
  });
  static const Signature signature("AtbMLAPreprocess", NAMES(MLA_ARGUMENTS));
  const std::string plan = log_plan(signature, arguments, status);
  if (status == 0) (*op)->plan = plan;
  return status;
}

static int execute(void* workspace, uint64_t workspace_size, Operation* op, Context* context) {
  return guarded("AtbMLAPreprocess", [&] {
    REQUIRE(op, kInvalidOperationAddress, "op is null");
    REQUIRE(op->kernel, kNullRunner, "the operation has not been set up");
    REQUIRE(context == op->context, kInvalidParam, "the context is not the one given to the setup");
    REQUIRE(context->stream, kInvalidParam, "the context has no stream");
    REQUIRE(context->device == current_device(), kRuntimeFailure, "the context's buffers are on device ",
            context->device);
    REQUIRE(workspace && workspace_size >= op->workspace_size, kInvalidParam, "the workspace is too small");
    begin_launch("AtbMLAPreprocess", op->plan, workspace, workspace_size, op->workspace_size,
                 context->stream);
    op->kernel();
  });
}

static const bool defined =
    (define_entry_point("AtbMLAPreprocessGetWorkspaceSize", reinterpret_cast<void*>(setup)),
     define_entry_point("AtbMLAPreprocess", reinterpret_cast<void*>(execute)), true);

}  // namespace cann::mla
