"""Runs a client's program, `python PROGRAM with|without RESULT_FILE`, with or without `apex` to be found.

Import it before the client. The result holds what each scenario returned, and the apex ops that it ran.
"""

import importlib
import os
import sys
from pathlib import Path

import torch

WITH_APEX = sys.argv[1] == "with"
_ops = set()


class _Recorder:
    def __init__(self, backend):
        self.backend = backend

    def __getattr__(self, name):
        _ops.add(name)
        return getattr(self.backend, name)


if WITH_APEX:
    _backends = importlib.import_module("apex._backends")
    _backends.by_device[torch.device("cpu")] = _Recorder(_backends.load("cpu"))
else:
    _shims = [path.stem for path in (Path(__file__).parents[3] / "shims").glob("*.py")]
    sys.modules.update(dict.fromkeys(["apex", *_shims]))  # None makes an import fail


def start_one_rank():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def run(*scenarios):
    results = {}
    for scenario in scenarios:
        _ops.clear()
        torch.manual_seed(0)
        results[scenario.__name__] = scenario() | {"ops": sorted(_ops)}
    torch.save(results, sys.argv[2])
