"""Loads the compiled kernels of the best instruction set that this processor runs."""

import importlib
import os
from typing import Any

ISAS = ("baseline", "avx2", "avx512", "avx512bf16")

isa: str
kernels: Any


def _load(name: str) -> Any:
    try:
        return importlib.import_module(f"{__package__}._{name}")
    except ModuleNotFoundError as error:
        raise ImportError(
            "its kernels are not built; run `pip install .` or `make build` in the checkout"
        ) from error


def supported_isas() -> tuple[str, ...]:
    return ISAS[: ISAS.index(_load("baseline").best_isa) + 1]


def select(cap: str) -> None:
    """Use no instruction set above `cap`."""
    global isa, kernels
    if cap not in ISAS:
        raise ValueError(f"APEX_CPU_ISA is {cap!r}, but must be one of {', '.join(ISAS)}")
    isa = min(cap, supported_isas()[-1], key=ISAS.index)
    kernels = _load(isa)


select(os.environ.get("APEX_CPU_ISA") or ISAS[-1])
