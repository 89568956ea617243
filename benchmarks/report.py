"""Results as Markdown tables, and as a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

TINY_CALL_ALLOWANCE = 8e-6  # per direction, for the Python between a module and its kernel

CASE_HEADER = (
    "| Family | Case | Pass | Ours, µs | Peers, µs | Speed-up | Time / floor |\n|---|---|---|--:|---|--:|--:|"
)


@dataclass
class Result:
    family: str
    label: str
    backward: bool
    nbytes: int
    ours: float
    peers: dict[str, float]
    over_floor: float | None

    @property
    def speedup(self) -> float:
        return min(self.peers.values()) / self.ours

    @property
    def speedup_with_allowance(self) -> float:
        return (min(self.peers.values()) + TINY_CALL_ALLOWANCE * (1 + self.backward)) / self.ours

    def row(self) -> str:
        peers = ", ".join(f"{name} {seconds * 1e6:.1f}" for name, seconds in self.peers.items())
        floor = f"{self.over_floor:.2f}" if self.over_floor else ""
        direction = "forward + backward" if self.backward else "forward"
        cells = (
            self.family,
            self.label,
            direction,
            f"{self.ours * 1e6:.1f}",
            peers,
            f"{self.speedup:.2f}",
            floor,
        )
        return f"| {' | '.join(cells)} |"


def by_family(results: Sequence[Result]) -> dict[str, list[Result]]:
    return {
        name: [r for r in results if r.family == name] for name in dict.fromkeys(r.family for r in results)
    }


def summary(results: Sequence[Result], large_megabytes: int) -> str:
    lines = [
        "| Family | Speed-up, geometric mean | Worst | Worst, allowing 8 µs per direction "
        f"| Worst time / floor from {large_megabytes} MB, forward | With backward |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, family in by_family(results).items():
        speedups = [r.speedup for r in family]
        figures = [geometric_mean(speedups), min(speedups), min(r.speedup_with_allowance for r in family)]
        for backward in (False, True):
            large = [r for r in family if r.backward == backward and r.nbytes >= large_megabytes << 20]
            figures.append(max((r.over_floor for r in large if r.over_floor), default=0))
        lines.append(f"| {name} | {' | '.join(f'{figure:.2f}' if figure else '' for figure in figures)} |")
    return "\n".join(lines)


def draw_chart(results: Sequence[Result], path: Path) -> None:
    from matplotlib import pyplot

    families = by_family(results)
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.38 * len(families)), layout="constrained")
    for row, family in enumerate(families.values()):
        speedups = [r.speedup for r in family]
        mean = geometric_mean(speedups)
        axes.barh(row, mean - 1, left=1, height=0.6, color="#9ec5e8")
        axes.plot(speedups, [row] * len(speedups), "o", color="#1f4e79", markersize=3)
    axes.set_yticks(
        range(len(families)),
        [f"{n}  {geometric_mean(r.speedup for r in f):.1f}x" for n, f in families.items()],
    )
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed-up over the fastest peer (bar: geometric mean; dots: cases)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
