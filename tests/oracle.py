"""What each op means, in float64 PyTorch, and how near a result must come."""

import math

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def layer_norm(x, weight, bias, shape, eps):
    return F.layer_norm(x, shape, weight, bias, eps)


def rms_norm(x, weight, shape, eps):
    x = x / (x.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).sqrt()
    return x if weight is None else x * weight


def softmax(x, mask, scale, causal):
    queries, keys = x.shape[-2:]
    hidden = torch.zeros(x.shape, dtype=torch.bool) if mask is None else mask.bool().expand(x.shape)
    if causal:
        hidden = hidden | torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    filler = torch.where(hidden.all(-1, keepdim=True), 0.0, -math.inf)
    return torch.where(hidden, 0.0, torch.where(hidden, filler, x * scale).softmax(-1))


def rotate(x, cos, sin):
    half = cos.shape[-1] // 2
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat(
        (
            first * cos[..., :half] - second * sin[..., :half],
            second * cos[..., half:] + first * sin[..., half:],
            rest,
        ),
        -1,
    )


def rope_cached(t, cos, sin):
    return rotate(t, cos[: len(t)], sin[: len(t)])


def rope(t, freqs):
    return rope_cached(t, freqs.cos(), freqs.sin())


def rope_thd(t, cu_seqlens, freqs):
    before, *sequences, after = t.tensor_split(cu_seqlens.tolist())
    return torch.cat([before, *(rope(sequence[:, None], freqs)[:, 0] for sequence in sequences), after])


def rope_2d(t, height, width, cos_h, sin_h, cos_w, sin_w):
    pixels = torch.arange(height * width)
    rows, columns = pixels // width, pixels % width
    by_row, by_column = t.chunk(2, -1)
    return torch.cat(
        (
            rotate(by_row, cos_h[:, rows], sin_h[:, rows]),
            rotate(by_column, cos_w[:, columns], sin_w[:, columns]),
        ),
        -1,
    )


def mlp(x, weight1, bias1, weight2, bias2):
    return F.linear(F.gelu(F.linear(x, weight1, bias1), approximate="tanh"), weight2, bias2)


def assert_close(actual, expected, through=torch.float32, name="result", scale=0.0):
    """`actual` is the float64 `expected`, give or take its own last place and the noise of the arithmetic.

    `through` is the narrowest dtype that an intermediate has to be stored in. The noise is relative to the
    largest result, or to `scale` if the terms are that large and cancel.
    """
    finite = expected[expected.isfinite()]
    scale = max(scale, finite.abs().max().item() if finite.numel() else 0.0)
    noise = 3e-6 if through is torch.float32 else 2 * torch.finfo(through).eps
    info = torch.finfo(actual.dtype)
    torch.testing.assert_close(
        actual.detach().cpu().double(),
        expected.detach(),
        rtol=info.eps,
        atol=noise * scale + info.smallest_normal * info.eps,
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )


def to_device(tensor, device):
    """A new leaf with the same strides and offset, which `Tensor.to` would not keep."""
    memory = tensor.detach().as_strided(
        (tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0
    )
    moved = memory.to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return moved.detach().requires_grad_(tensor.requires_grad)


def compare(target, ours, exact, *args, grad_layout="contiguous", through=(torch.float32,) * 2, scale=0.0):
    """Check `ours(*args)` on the target against `exact(*args)`, and the gradient of each argument that wants one.

    `through` is `assert_close`'s, for the output and for the gradients. Returns the output.
    """
    moved = [to_device(arg, target.device) if torch.is_tensor(arg) else arg for arg in args]
    wide = [
        arg.detach().double().requires_grad_(arg.requires_grad)
        if torch.is_tensor(arg) and arg.is_floating_point()
        else arg
        for arg in args
    ]
    output, expected = ours(*moved), exact(*wide)
    assert output.device == target.device
    assert_close(output, expected, through[0], "output")

    wanted = [i for i, arg in enumerate(args) if torch.is_tensor(arg) and arg.requires_grad]
    if wanted:
        grad = randn(*output.shape, dtype=output.dtype, layout=grad_layout)
        grad_there = to_device(grad, target.device)
        gradients = torch.autograd.grad(output, [moved[i] for i in wanted], grad_there)
        exact_gradients = torch.autograd.grad(expected, [wide[i] for i in wanted], grad.double())
        for i, gradient, exact_gradient in zip(wanted, gradients, exact_gradients, strict=True):
            assert_close(gradient, exact_gradient, through[1], f"gradient of argument {i}", scale)
        assert torch.equal(grad_there.cpu(), grad), "the incoming gradient was overwritten"
    for arg, arg_there in zip(args, moved, strict=True):
        if torch.is_tensor(arg):
            torch.testing.assert_close(arg_there.cpu(), arg, rtol=0, atol=0, equal_nan=True)
    return output


LAYOUTS = ["contiguous", "transposed", "permuted", "sliced", "stepped", "unaligned", "expanded", "constant"]
layouts, dtypes, seeds = st.sampled_from(LAYOUTS), st.sampled_from(DTYPES), st.integers(0, 2**16)


def with_layout(values, layout):
    """A tensor of this shape with unusual strides. It has these values, except where it repeats some."""
    rank = values.dim()
    if layout == "transposed" and rank >= 2:
        return values.mT.contiguous().mT
    if layout == "permuted" and rank >= 2:
        return values.transpose(0, -2).contiguous().transpose(0, -2)
    if layout == "expanded":
        return values[:1].expand(values.shape)
    if layout == "constant":
        return values.flatten()[0].expand(values.shape)
    # The gaps hold values that would spoil any result that read them.
    poison = math.nan if values.is_floating_point() else 1
    if layout == "sliced":
        return values.new_full([size + 1 for size in values.shape], poison)[(slice(1, None),) * rank].copy_(
            values
        )
    if layout == "stepped":
        return values.new_full((*values.shape, 2), poison)[..., 0].copy_(values)
    if layout == "unaligned":
        return values.new_full((values.numel() + 2,), poison)[1:-1].view(values.shape).copy_(values)
    return values


def randn(*shape, dtype=torch.float32, layout="contiguous", grad=False):
    return with_layout(torch.randn(shape).to(dtype), layout).detach().requires_grad_(grad)


def saved_by(function):
    """Its result, and the tensors that autograd kept for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(), saved
