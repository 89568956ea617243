"""megatron-core 0.16: training steps of a GPTModel."""

import contextlib

import harness
import test_docs
import torch

# The two patches that Megatron needs on a machine without CUDA, with or without apex.
torch.cuda.current_device = lambda: "cpu"
from megatron.core.tensor_parallel.random import CudaRNGStatesTracker  # noqa: E402

CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()

from megatron.core import optimizer as optimizers  # noqa: E402
from megatron.core import parallel_state  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.torch_norm import WrappedTorchNorm  # noqa: E402
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules  # noqa: E402

LAYERS, VOCABULARY, LENGTH = 2, 96, 32


def build(dtype, spec=None, **options):
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=64,
        num_attention_heads=4,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.1,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        masked_softmax_fusion=harness.WITH_APEX,
        gradient_accumulation_fusion=harness.WITH_APEX,
        **options,
    )
    spec = spec or get_gpt_layer_local_spec(normalization=config.normalization)
    return GPTModel(config, spec, VOCABULARY, LENGTH).to(dtype)


def train(model, steps=4):
    """Two microbatches a step, with float32 `main_grad` buffers and master weights, as Megatron keeps them."""
    parameters = dict(model.named_parameters())
    masters = [parameter.detach().float().clone() for parameter in parameters.values()]
    for parameter, master in zip(parameters.values(), masters, strict=True):
        parameter.main_grad = master.grad = torch.zeros_like(master)
    # As Megatron calls its choice, which is apex's FusedAdam if that imports.
    mode = {} if optimizers.USING_PYTORCH_OPTIMIZER else {"adam_w_mode": True}
    optimizer = optimizers.Adam(masters, lr=3e-3, weight_decay=0.1, eps=1e-5, **mode)

    text = torch.randint(VOCABULARY, (2, 3, LENGTH + 1), generator=torch.Generator().manual_seed(1))
    positions, future = torch.arange(LENGTH).expand(3, -1), torch.ones(1, 1, LENGTH, LENGTH).triu(1).bool()
    losses, gradients = [], []
    for _ in range(steps):
        for tokens in text:
            loss = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:]).mean()
            loss.backward()
            losses.append(loss.item())
            for parameter in parameters.values():
                if parameter.grad is not None:
                    parameter.main_grad += parameter.grad
                    parameter.grad = None
        gradients.append({name: parameter.main_grad.clone() for name, parameter in parameters.items()})
        optimizer.step()
        for parameter, master in zip(parameters.values(), masters, strict=True):
            parameter.data.copy_(master)
            master.grad.zero_()
    return {
        "losses": losses,
        "gradients": gradients[0],
        "weights": masters,
        "optimizer": type(optimizer).__name__,
    }


def float32():
    return train(build(torch.float32))


def bfloat16():
    return train(build(torch.bfloat16, memory_efficient_layer_norm=harness.WITH_APEX))


def rms_norm():
    """The outside fault of docs/clients.md, and its workaround."""
    try:
        build(torch.float32, normalization="RMSNorm")
        error = None
    except AssertionError as failure:
        error = str(failure)
    torch.manual_seed(0)
    layer = get_gpt_layer_local_spec(normalization="RMSNorm")
    block = TransformerBlockSubmodules([layer] * LAYERS, layer_norm=WrappedTorchNorm)
    return train(build(torch.float32, block, normalization="RMSNorm")) | {"error": error}


def gradient_norm_and_clipping():
    """What Megatron's clipping calls. Its own wrappers make tensors on a literal "cuda"."""
    from megatron.core.optimizer import clip_grads

    gradients, flag = [torch.randn(size) for size in (5, 1000, 70_000)], torch.zeros(1, dtype=torch.int)
    if not harness.WITH_APEX:
        norm = torch.cat(gradients).norm().reshape(1)
        return {"norm": norm, "clipped": [gradient / norm for gradient in gradients]}
    norm, _ = clip_grads.multi_tensor_applier(clip_grads.l2_norm_impl, flag, [gradients], False)
    clip_grads.multi_tensor_applier(
        clip_grads.multi_tensor_scale_impl, flag, [gradients] * 2, 1 / norm.item()
    )
    return {"norm": norm, "clipped": gradients}


def snippets():
    """The blocks of the docs that are marked `needs: clients`."""
    for page in test_docs.PAGES:
        test_docs.run(page, "clients")
    return {"count": sum(len(test_docs.blocks(page, "clients")) for page in test_docs.PAGES)}


harness.start_one_rank()
parallel_state.initialize_model_parallel()
harness.run(float32, bfloat16, rms_norm, gradient_norm_and_clipping, snippets)
