"""Measures a training step of the GPT, eager and compiled: speed, peak memory, and where the time goes."""

import argparse
import statistics
import time
from collections import defaultdict
from itertools import accumulate

import torch
from gpt import VOCABULARY, Trainer, parse_options
from torch import Tensor
from torch.profiler import profile


def peak_bytes(trainer: Trainer, text: Tensor) -> int:
    """The most that a step allocates beyond the parameters and the optimizer's state."""
    with profile(profile_memory=True) as profiled:
        trainer.step(text)
    events = profiled.profiler.kineto_results.events()
    changes = [e for e in events if e.name() == "[memory]" and e.device_index() == text.get_device()]
    return max(accumulate(e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())))


def time_by_operator(trainer: Trainer, text: Tensor) -> dict[str, float]:
    """Each operator's share of the step, largest first."""
    with profile() as profiled:
        for _ in range(3):
            trainer.step(text)
    times: dict[str, float] = defaultdict(float)
    for event in profiled.key_averages():
        own_time = event.self_cpu_time_total if text.is_cpu else event.self_device_time_total
        times[event.key if "::" in event.key and " " not in event.key else "Python and autograd"] += own_time
    return {name: times[name] / sum(times.values()) for name in sorted(times, key=lambda name: -times[name])}


def main() -> None:
    options, config = parse_options(argparse.ArgumentParser(description=__doc__))
    text = torch.randint(VOCABULARY, (config.context + 1, config.batch), device=options.device)
    trainers = {}
    for name in ("PyTorch", "PyTorch, compiled", "apex", "apex, compiled"):
        trainers[name] = Trainer(config, name.startswith("apex"), options.device)
        if name.endswith("compiled"):
            trainers[name].model.compile(dynamic=False)

    seconds = defaultdict(list)
    for _ in range(15):
        for name, trainer in trainers.items():
            start = time.perf_counter()
            trainer.step(text)
            seconds[name].append(time.perf_counter() - start)

    print("| Model | Tokens/s | Speed-up | Peak memory, MB |\n|---|--:|--:|--:|")
    speeds = {name: config.batch * config.context / statistics.median(seconds[name]) for name in trainers}
    for name, speed in speeds.items():
        megabytes = peak_bytes(trainers[name], text) / 2**20
        print(f"| {name} | {speed:,.0f} | {speed / speeds['PyTorch']:.2f} | {megabytes:.0f} |")
    print("\n| Operator | Share of apex's step |\n|---|--:|")
    for name, share in time_by_operator(trainers["apex"], text).items():
        if share >= 0.005:
            print(f"| {name} | {share:.1%} |")


if __name__ == "__main__":
    main()
