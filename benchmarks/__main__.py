"""Times each family beside the fastest of its peers, and prints the tables as Markdown."""

import argparse
import ctypes
import importlib
import os
import pkgutil
import re
from pathlib import Path

import torch

from . import families
from .case import VARIANTS, Case, Settings
from .report import CASE_HEADER, Result, draw_chart, summary
from .timing import time_calls, time_on_gpu

FAMILIES = [module.name for module in pkgutil.iter_modules(families.__path__)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}; by default all")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="any but 0 draws other shapes")
    parser.add_argument(
        "--variant", choices=VARIANTS, default="plain", help="; ".join(map(": ".join, VARIANTS.items()))
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="in place of all three")
    parser.add_argument(
        "--match", default="", help="time only the cases whose name has this regular expression"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which is slow to start"
    )
    parser.add_argument("--default-allocator", action="store_true", help="let malloc return freed memory")
    parser.add_argument("--chart", type=Path, help="also draw the results into this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"no such family: {', '.join(unknown)}")
    return arguments


def keep_freed_memory() -> None:
    """Otherwise page faults, not kernels, decide the large cases."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def measure(case: Case, device: torch.device, rounds: int) -> Result:
    calls = {"ours": case.ours, **case.peers, **({"floor": case.floor} if case.floor else {})}
    with torch.set_grad_enabled(case.backward):
        seconds = time_calls(calls, device, rounds)
        ours, floor = seconds.pop("ours"), seconds.pop("floor", None)
        over_floor = ours / floor if floor else None
        if case.floor and device.type == "cuda":  # at 64 MB, autograd's host time would still hide a kernel's
            with torch.cuda.device(device):
                over_floor = time_on_gpu(case.ours, rounds) / time_on_gpu(case.floor, rounds)
    return Result(case.family, case.label, case.backward, case.nbytes, ours, seconds, over_floor)


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    if not arguments.default_allocator:
        keep_freed_memory()
    if arguments.device.type == "cpu":  # a pool of compilers would start up on the cores being timed
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    on_gpu = arguments.device.type == "cuda"
    hardware = torch.cuda.get_device_name(arguments.device) if on_gpu else f"{arguments.threads} threads"
    print(f"torch {torch.__version__}, {arguments.device}, {hardware}\n\n{CASE_HEADER}")

    results = []
    for name in arguments.families or FAMILIES:
        torch.manual_seed(arguments.seed)
        settings = Settings(
            arguments.device, arguments.seed, arguments.variant, compile=not arguments.no_compile
        )
        if arguments.dtype:
            settings.dtypes = [getattr(torch, arguments.dtype)]
        for case in importlib.import_module(f"{families.__name__}.{name}").cases(settings):
            if re.search(arguments.match, f"{case.family} {case.label}"):
                results.append(measure(case, arguments.device, arguments.rounds))
                print(results[-1].row(), flush=True)
    print(f"\n{summary(results, large_megabytes=64 if on_gpu else 4)}")
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
