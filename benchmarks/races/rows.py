"""The rows of the table, and the targets that several parts share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from timing import print_row

# Each is a baseline's time over ours.
LEVEL = 1.0
SKIMMING_LITTLE = 1 / 1.15
SKIM_TRAINING = 1 / 1.3
LINEAR = 10 / 11


class Ratio(NamedTuple):
    """A baseline's cost over ours, and the least that it should be."""

    baseline: str
    value: float
    target: float

    @property
    def holds(self) -> bool:
        """To the two decimals that are shown."""
        return round(self.value, 2) >= round(self.target, 2)

    def __str__(self) -> str:
        value = f"{self.value:.2f}" if self.holds else f"**{self.value:.2f}**"
        return f"{self.baseline} {value} ({round(self.target, 2):g})"


class Row(NamedTuple):
    """One piece of work. `flops` are those that the model's definition needs for it."""

    work: str
    seconds: float
    compile_seconds: float | None
    peak_bytes: float
    flops: float
    ratios: Sequence[Ratio] = ()

    @property
    def holds(self) -> bool:
        """Whether every target is met."""
        return all(ratio.holds for ratio in self.ratios)

    def against(self, baseline: str, seconds: float, target: float = LEVEL) -> "Row":
        """With one more ratio, to a baseline that takes `seconds`."""
        return self.also(Ratio(baseline, seconds / self.seconds, target))

    def against_each(self, times: Mapping[str, float], targets: Mapping[str, float]) -> "Row":
        """With a ratio for each of `targets`, to the best of the `times` whose names start so."""
        row = self
        for name, target in targets.items():
            row = row.against(name, min(t for n, t in times.items() if n.startswith(name)), target)
        return row

    def tenfold(self, tenth: "Row") -> "Row":
        """With the check that this costs at most eleven times a `tenth` of its input."""
        return self.against("ten tenths", 10 * tenth.seconds, LINEAR)

    def also(self, ratio: Ratio) -> "Row":
        """With one more ratio."""
        return self._replace(ratios=[*self.ratios, ratio])

    def print(self, matmul_rate: float) -> None:
        """As Markdown."""
        print_row(
            self.work,
            f"{self.seconds * 1e3:.3g} ms" if self.seconds < 0.9995 else f"{self.seconds:.3g} s",
            "" if self.compile_seconds is None else f"{max(self.compile_seconds, 0):.1f}",
            f"{self.peak_bytes / 1e6:,.0f}",
            f"{self.flops / self.seconds / matmul_rate:.0%}" if self.flops else "",
            "; ".join(map(str, self.ratios)),
        )


def skim_target(skim_rate: float) -> float:
    """Against an LSTM. Under half of the tokens counts as skimming little."""
    return SKIMMING_LITTLE if skim_rate < 0.5 else LEVEL


def print_header(title: str) -> None:
    """Starts a part's table."""
    print(f"\n### {title}\n")
    print_row("Work", "Time", "Compile, s", "Peak MB", "Matmul", "Ratio (target)", header=True)
