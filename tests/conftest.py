"""The `target` fixture runs a test on each back end that `--target` names, and proves which one served it."""

import dataclasses
import os

import arm
import hypothesis
import pytest
import torch

from apex import _backends

ISAS = ("baseline", "avx2", "avx512", "avx512bf16")
# The device, and the back end that must serve it.
TARGETS = {
    **dict.fromkeys(ISAS, ("cpu", "cpu")),
    "neon": ("cpu", "cpu"),
    "portable": ("cpu", "portable"),
    "triton": ("cpu", "triton"),
    "cuda": ("cuda", "triton"),
    "npu": ("npu", "ascend"),
}

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TEST_EXAMPLES", 25)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--target",
        action="append",
        choices=TARGETS,
        help="run only the op tests, on this back end; by default they run on portable and each instruction set",
    )


def pytest_configure(config):
    if "triton" in (config.getoption("target") or ()):
        from gpu import interpreter

        interpreter.install()


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        names = metafunc.config.getoption("target") or (
            "portable",
            *_backends.load("cpu.library").supported_isas(),
        )
        metafunc.parametrize("target", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("target"):
        shared = config.rootpath / "tests"
        items[:] = [item for item in items if "target" in item.fixturenames or item.path.parent != shared]


@dataclasses.dataclass
class Target:
    name: str
    device: torch.device
    served: list  # the name of each op that the back end has run


class Recorder:
    def __init__(self, backend, served):
        self.backend, self.served, self.__name__ = backend, served, backend.__name__

    def __getattr__(self, name):
        self.served.append(name)
        return getattr(self.backend, name)


@pytest.fixture
def target(request, monkeypatch):
    name = request.param
    device_type, backend_name = TARGETS[name]
    device, backend = torch.empty(0, device=device_type).device, _backends.load(backend_name)
    if name not in ("portable", "triton"):
        assert _backends.by_device[device] is backend
    if name in ISAS:
        monkeypatch.setattr(backend.library, "kernels", None)
        monkeypatch.setattr(backend.library, "isa", None)
        backend.library.select(name)
        assert backend.library.isa == name, f"this processor lacks {name}"
    if name == "neon":
        monkeypatch.setattr(backend.library, "kernels", arm.Kernels())
        monkeypatch.setattr(backend.library, "isa", "baseline")
    target = Target(name, device, [])
    monkeypatch.setitem(_backends.by_device, device, Recorder(backend, target.served))
    yield target
    assert target.served or name == "portable" or request.node.get_closest_marker("no_kernel"), (
        f"no op reached the {backend_name} back end"
    )


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
