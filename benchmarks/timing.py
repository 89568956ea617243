"""Times calls in turns, so that a slow spell of the machine falls on all of them alike."""

import statistics
import time
from collections.abc import Mapping

import torch

from .case import Call

TURN_SECONDS = 0.005


def time_calls(calls: Mapping[str, Call], device: torch.device, rounds: int) -> dict[str, float]:
    """The median seconds per call."""
    synchronize = torch.get_device_module(device).synchronize

    def turn(call: Call, repeats: int) -> float:
        call()  # brings back what the others pushed out of the caches, and compiles the first time
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize()
        return (time.perf_counter() - start) / repeats

    repeats = {name: max(1, int(TURN_SECONDS / turn(call, 2))) for name, call in calls.items()}
    samples = [{name: turn(call, repeats[name]) for name, call in calls.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in calls}


def time_on_gpu(call: Call, rounds: int) -> float:
    """The median seconds that the GPU spends on a call, whatever the host takes to queue it."""
    repeats, samples = 8, []
    for _ in range(rounds):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(20_000_000)  # some 10 ms of cycles, in which the host queues all the calls
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(samples)
