"""Trains one small GPT twice, on apex's layers and on PyTorch's, and prints both losses and both speeds."""

import argparse
import statistics
import time
from pydoc_data.topics import topics

import torch
from gpt import Trainer, parse_options, positive
from tqdm import trange


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=argparse.FileType("rb"), help="by default Python's manual")
    parser.add_argument("--steps", type=positive, default=100, help="default: %(default)s")
    options, config = parse_options(parser)
    content = options.text.read() if options.text else "\n".join(topics.values()).encode()
    if len(content) <= config.context:
        parser.error(
            f"the text has {len(content)} bytes, but needs more than the context of {config.context}"
        )

    windows = torch.frombuffer(bytearray(content), dtype=torch.uint8).unfold(0, config.context + 1, 1)
    trainers = {name: Trainer(config, name == "apex", options.device) for name in ("apex", "PyTorch")}
    seconds: dict[str, list[float]] = {name: [] for name in trainers}

    print(f"{'step':>6}{'apex loss':>14}{'PyTorch loss':>14}")
    for step in (progress := trange(1, options.steps + 1, unit="step", leave=False)):
        text = windows[torch.randint(len(windows), (config.batch,))].t().long().to(options.device)
        row = f"{step:>6}"
        for name, trainer in trainers.items():  # in turns, so that a busy machine slows both alike
            start = time.perf_counter()
            row += f"{trainer.step(text):>14.4f}"
            seconds[name].append(time.perf_counter() - start)
        if step in (1, options.steps) or step % max(1, options.steps // 10) == 0:
            progress.write(row)

    speeds = {name: config.batch * config.context / statistics.median(seconds[name]) for name in trainers}
    for name, speed in speeds.items():
        print(f"{name:<8}{speed:>10,.0f} tokens/s  {speed / speeds['PyTorch']:.2f}x")


if __name__ == "__main__":
    main()
