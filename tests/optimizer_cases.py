"""Parameter lists, gradients and float64 references that the optimizers' tests share."""

import torch
from torch import nn

from apex.optimizers import FusedAdam, FusedLAMB, FusedSGD

# Each optimizer with the most state that it can have.
OPTIMIZERS = {
    "adam": lambda params: FusedAdam(params, lr=0.01, weight_decay=0.1),
    "adam-master": lambda params: FusedAdam(params, lr=0.01, capturable=True, master_weights=True),
    "sgd": lambda params: FusedSGD(params, lr=0.01, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "lamb": lambda params: FusedLAMB(params, lr=0.01),
}


def awkward_parameters(device="cpu"):
    generator = torch.Generator().manual_seed(0)

    def values(*shape, dtype=torch.float32):
        return torch.randn(shape, generator=generator).to(device, dtype)

    tensors = [
        values(7, 19),
        values(0, 3),
        values(),
        values(2, 3, 5, 4).permute(0, 3, 1, 2),  # channels last
        values(37, dtype=torch.bfloat16),
        values(5, 7, dtype=torch.float16),
        values(9),  # has a gradient at some steps only
        values(3),  # never has one
    ]
    return [nn.Parameter(tensor) for tensor in tensors]


def give_gradients(params, step, scale=1.0):
    generator = torch.Generator().manual_seed(step)
    for index, param in enumerate(params):
        grad = torch.empty_like(param).copy_(
            torch.randn(param.shape, generator=generator).to(param.dtype) * scale
        )
        param.grad = None if index == 7 or (index == 6 and step % 3 == 0) else grad


def train(optimizer, params, steps):
    for step in steps:
        give_gradients(params, step)
        optimizer.step()


def everything(optimizer):
    """Copies of all parameters and state, to compare bit for bit."""
    state = optimizer.state_dict()

    def copy(value):
        return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value

    return {
        "params": [copy(param) for group in optimizer.param_groups for param in group["params"]],
        "state": {i: {name: copy(v) for name, v in s.items()} for i, s in state["state"].items()},
        "steps": [copy(group.get("step")) for group in state["param_groups"]],
    }


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


class ReferenceLAMB(torch.optim.Optimizer):
    """The paper's algorithm, with Apex's switches; Adam if `adaptive` is off and nothing is clipped."""

    def __init__(self, params, adaptive=True, **options):
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01, "max_grad_norm": 1}
        switches = {"bias_correction": True, "adam_w_mode": True, "grad_averaging": True, "use_nvlamb": False}
        super().__init__(params, defaults | switches | options)
        self.adaptive = adaptive

    @torch.no_grad()
    def step(self):
        work = [(g, p) for g in self.param_groups for p in g["params"] if p.grad is not None]
        grad_norm = torch.cat([param.grad.flatten() for _, param in work]).norm()
        for group, param in work:
            (beta1, beta2), decay, state = group["betas"], group["weight_decay"], self.state[param]
            grad = param.grad / max(1, grad_norm / group["max_grad_norm"] if group["max_grad_norm"] else 1)
            if not group["adam_w_mode"]:
                grad = grad + decay * param
            step = state["step"] = state.get("step", 0) + 1
            m = state["m"] = beta1 * state.get("m", 0) + (1 - beta1 if group["grad_averaging"] else 1) * grad
            v = state["v"] = beta2 * state.get("v", 0) + (1 - beta2) * grad**2
            if group["bias_correction"]:
                m, v = m / (1 - beta1**step), v / (1 - beta2**step)
            update = m / (v.sqrt() + group["eps"]) + (decay * param if group["adam_w_mode"] else 0)
            if self.adaptive and (decay or group["use_nvlamb"]) and param.norm() > 0 and update.norm() > 0:
                update *= param.norm() / update.norm()
            param -= group["lr"] * update


def assert_follows(make, make_reference, params, steps, give=give_gradients):
    """Step beside a float64 twin. A 16-bit parameter with no master hands its rounding on to its twin."""
    twins = [nn.Parameter(param.detach().cpu().double()) for param in params]
    optimizer, reference = make(params), make_reference(twins)
    for step in range(steps):
        give(params, step)
        for param, twin in zip(params, twins, strict=True):
            twin.grad = None if param.grad is None else param.grad.cpu().double()
        optimizer.step()
        reference.step()
        for param, twin in zip(params, twins, strict=True):
            actual, master = param.detach().cpu(), optimizer.state.get(param, {}).get("master_param")
            if master is not None:
                assert torch.equal(actual, master.cpu().to(param.dtype))
                actual = master.cpu()
            rounding = torch.finfo(actual.dtype).eps / 2
            torch.testing.assert_close(actual.double(), twin.detach(), rtol=rounding + 2e-6, atol=2e-6)
            if actual.dtype.itemsize == 2:
                twin.data.copy_(actual)
    return optimizer
