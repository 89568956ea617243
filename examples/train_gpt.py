"""Trains one small GPT twice, on apex's layers and on PyTorch's, and prints both losses and both speeds."""

import argparse
import statistics
import time
from dataclasses import asdict
from pydoc_data.topics import topics

import torch
from gpt import Size, Trainer
from tqdm import trange


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=argparse.FileType("rb"), help="by default Python's manual")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="compute under autocast")
    for name, default in {"steps": 100, "batch": 8, **asdict(Size())}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    options = parser.parse_args()
    size = Size(options.layers, options.width, options.heads, options.context)
    content = options.text.read() if options.text else "\n".join(topics.values()).encode()
    if len(content) <= size.context:
        parser.error(f"the text has {len(content)} bytes, but needs more than the context of {size.context}")
    if size.width % (2 * size.heads):
        parser.error("the width must be a multiple of twice the heads")

    windows = torch.frombuffer(bytearray(content), dtype=torch.uint8).unfold(0, size.context + 1, 1)
    names = {"apex": True, "PyTorch": False}
    trainers = {name: Trainer(size, fused, options.device, options.bfloat16) for name, fused in names.items()}
    seconds: dict[str, list[float]] = {name: [] for name in trainers}

    print(f"{'step':>6}{'apex loss':>14}{'PyTorch loss':>14}")
    for step in (progress := trange(1, options.steps + 1, unit="step", leave=False)):
        text = windows[torch.randint(len(windows), (options.batch,))].t().long().to(options.device)
        row = f"{step:>6}"
        for name, trainer in trainers.items():  # in turns, so that a busy machine slows both alike
            start = time.perf_counter()
            row += f"{trainer.step(text):>14.4f}"
            seconds[name].append(time.perf_counter() - start)
        if step in (1, options.steps) or step % max(1, options.steps // 10) == 0:
            progress.write(row)

    speeds = {name: options.batch * size.context / statistics.median(seconds[name]) for name in trainers}
    for name, speed in speeds.items():
        print(f"{name:<8}{speed:>10,.0f} tokens/s  {speed / speeds['PyTorch']:.2f}x")


if __name__ == "__main__":
    main()
