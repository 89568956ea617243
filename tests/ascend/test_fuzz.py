"""Seeded fuzzing of apex.npu and its header parser. `make test-slow` makes 100,000 calls to each."""

import collections
import math
import os
import random
import re
from pathlib import Path

import cann
import pytest
import torch

from apex import npu
from apex.npu._signature import declarations, parse
from ascend.support import assert_nothing_leaked, in_new_process

COUNTS = [2000, pytest.param(100_000, marks=pytest.mark.slow)]
CLEAR_ERRORS = (TypeError, ValueError, RuntimeError, OverflowError)
UNCLEAR = re.compile("INTERNAL ASSERT|incompatible function arguments|Unable to cast|^$")
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64, torch.bool, torch.uint8]
FORMULAS = {"Abs": torch.abs, "Neg": torch.neg, "Round": torch.round}


class Arena:
    """Hands out tensors that lie side by side in one buffer, where any stray write shows."""

    SLOT, SLOTS = 2048, 48

    def __init__(self):
        self.pattern = torch.randint(0, 2, (self.SLOT * self.SLOTS,), dtype=torch.uint8)
        self.memory = self.pattern.npu()
        self.used = 0

    def tensor(self, rng, shape, dtype):
        self.used += 1
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        if rng.random() < 0.2:
            strides = [rng.choice([0, stride, 2 * stride]) for stride in strides]
        start = self.used * self.SLOT // dtype.itemsize + rng.choice([0, 0, 1, 3])
        return self.memory.view(dtype).as_strided(shape, strides, start)

    def assert_unchanged_but_for(self, outputs):
        now = self.memory.cpu()
        for tensor in outputs:
            place = tensor.shape, tensor.stride(), tensor.storage_offset()
            now.view(tensor.dtype).as_strided(*place).copy_(
                self.pattern.view(tensor.dtype).as_strided(*place)
            )
        assert torch.equal(now, self.pattern)
        self.memory.copy_(self.pattern)
        self.used = 0


def random_shape(rng):
    return [rng.choice([0, 1, 1, 2, 2, 2, 3]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 4]))]


def plausible(rng, c_type, tensor):
    def several(make):
        return [make() for _ in range(rng.randrange(4))]

    def small():
        return rng.choice([0, 0, 1, 1, -1, 2])

    makers = {
        "aclTensor*": tensor,
        "aclTensorList*": lambda: several(tensor),
        "aclScalar*": lambda: rng.choice([1, 0.5, True, -2.0]),
        "aclScalarList*": lambda: several(small),
        "aclIntArray*": lambda: several(small),
        "aclFloatArray*": lambda: several(lambda: small() / 2),
        "aclBoolArray*": lambda: several(lambda: small() == 1),
        "aclDataType": lambda: rng.choice(DTYPES[:2]),
        "bool": lambda: small() == 1,
        "float": lambda: small() / 2,
        "double": lambda: small() / 2,
        "char*": lambda: rng.choice(["none", "tanh", "relu"]),
    }
    return makers.get(c_type, small)()


def wrong_values():
    freed = torch.ones(2, device="npu")
    freed.untyped_storage().resize_(0)
    return [
        *(
            None,
            "x",
            "\0",
            "\ud800",
            b"x",
            object(),
            {},
            [],
            [None],
            [[1]],
            [2**63],
            [0.5],
            (True,),
            range(2),
        ),
        *(
            2**63,
            -(2**63) - 1,
            10**400,
            300,
            -300,
            math.nan,
            math.inf,
            1e300,
            1j,
            True,
            torch.qint8,
            torch.float64,
        ),
        *(torch.ones(2), torch.ones(2, device="meta"), torch.ones(2).to_sparse(), [torch.ones(2)], freed),
        torch.ones(2, device="npu:1"),
        torch.ones(1, device="npu").view([1] * 9),
        torch.ones(2, device="npu", requires_grad=True),
        torch.ones(2, device="npu")._neg_view(),
    ]


def assert_arrived(given, recorded):
    if isinstance(given, torch.Tensor):
        assert (recorded.shape, recorded.dtype) == (given.shape, given.dtype)
    elif isinstance(given, list | tuple):
        for pair in zip(given, recorded, strict=True):
            assert_arrived(*pair)
    elif not isinstance(given, torch.dtype):
        assert recorded == pytest.approx(given, nan_ok=True)


def fuzz_one_call(rng, name, arena, wrong):
    operator, shape, dtype = npu.operator(name), random_shape(rng), rng.choice(DTYPES[:4])

    def tensor():
        own_shape = shape if rng.random() < 0.85 else random_shape(rng)
        return arena.tensor(rng, own_shape, dtype if rng.random() < 0.9 else rng.choice(DTYPES))

    parameters = operator.signature.parameters
    given = {
        p.name: rng.choice(wrong) if rng.random() < 0.08 else plausible(rng, p.type, tensor)
        for p in parameters
    }
    outputs = [given[output] for output in operator.signature.outputs]
    outputs = [each for output in outputs for each in (output if isinstance(output, list) else [output])]
    with cann.trace() as trace:
        try:
            operator(*given.values())
            outcome = "ran"
        except CLEAR_ERRORS as error:
            assert not UNCLEAR.search(str(error)), error
            outcome = "refused by CANN" if "aclnn" in str(error) and "fail" in str(error) else "refused"
    if outcome == "ran":
        recorded = [call for call in trace.calls if call.name == f"aclnn{name}"]
        if name != "InplaceCopy":  # which also stages strided outputs
            assert_arrived(list(given.values()), list(recorded[0].args.values()))
        if name in FORMULAS and given["self"].dtype == given["out"].dtype == torch.float32:
            torch.testing.assert_close(
                given["out"].cpu(), FORMULAS[name](given["self"].cpu()), rtol=0, atol=0
            )
    launched = any(call.name == f"aclnn{name}" and call.status == 0 for call in trace.calls)
    arena.assert_unchanged_but_for([tensor for tensor in outputs if launched and tensor is not None])
    return outcome


def fuzz_calls(count, seed=0):
    rng, arena, wrong, names = random.Random(seed), Arena(), wrong_values(), npu.operators()
    outcomes = collections.Counter()
    for index in range(count):
        name = rng.choice(names)
        try:
            outcomes[fuzz_one_call(rng, name, arena, wrong)] += 1
        except Exception as error:
            raise AssertionError(f"call {index} of seed {seed}, to {name}") from error
    assert_nothing_leaked()
    assert len(outcomes) == 3 and min(outcomes.values()) > count // 10, outcomes
    print(dict(outcomes))


@pytest.mark.parametrize("count", COUNTS)
def test_calls(count):
    # Without the queue, so that a kernel that fails does not end the process.
    print(
        in_new_process(f"from ascend.test_fuzz import fuzz_calls; fuzz_calls({count})", TASK_QUEUE_ENABLE=0)
    )


def significant_tokens(text):
    return [token for token in re.findall(r"\w+|\S", text) if token != "const"]


@pytest.mark.parametrize("count", COUNTS)
def test_header_parser(count):
    rng, accepted = random.Random(0), 0
    headers = sorted(Path(os.environ["ASCEND_HOME_PATH"]).rglob("aclnn_*.h"))
    tokens = [re.findall(r"\w+|/\*|\*/|//|\s+|.", header.read_text("utf-8")) for header in headers]
    junk = [
        *"(),;*&[]{}=#\\\n\0é",
        "/*",
        "*/",
        "//",
        "const",
        "unsigned ",
        "long ",
        "aclnnStatus ",
        "...",
        " " * 5000,
    ]
    for _ in range(count):
        mutated = list(rng.choice(tokens))
        for _ in range(rng.randint(1, 8)):
            at = rng.randrange(len(mutated))
            mutated[at : at + rng.randrange(3)] = rng.choice([[], [rng.choice(junk)], [rng.choice(mutated)]])
        for name, parameter_list in declarations("".join(mutated)):
            try:
                signature = parse(name, parameter_list, from_header=True)
            except ValueError as error:
                assert f"aclnn{name}" in str(error)
                continue
            # What is accepted is read in full: no word or star is dropped or made up.
            accepted += 1
            ours, theirs = ", ".join(map(str, signature.parameters)), ",".join(parameter_list.split(",")[:-2])
            assert significant_tokens(ours) == significant_tokens(theirs)
    assert accepted > count // 2
