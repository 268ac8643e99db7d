"""Draws the Skim-RNN paper's figure 7, on one thread. Needs the extra "benchmarks".

python benchmarks/skim_gain.py FILE.png
"""

import argparse
import os

import matplotlib.pyplot as plt
import numpy as np
from races.lstms import Workload
from timing import race


def draw(file: str) -> None:
    """Measured and theoretical gain against the width, for one sequence of 256 steps."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Before XLA sizes its thread pool.
    widths, rates = [50, 100, 200, 400, 800, 1600], [0.5, 0.7, 0.9]
    measured, theory = np.empty((2, len(widths), len(rates)))
    for row, width in enumerate(widths):
        work = Workload(1, 256, width)
        times = race(
            {"Flax": work.flax(), **dict(zip(map(str, rates), work.ours(rates), strict=True))}, 3
        )
        measured[row] = [times["Flax"] / times[str(rate)] for rate in rates]
        theory[row] = [
            work.layer.flops(width, [round(100 * (1 - r)), round(100 * r)]).reduction for r in rates
        ]

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for column, rate in enumerate(rates):
        style = {"color": f"C{column}"}
        axes.plot(widths, measured[:, column], "o-", label=f"{rate:.0%} skimmed, measured", **style)
        axes.plot(widths, theory[:, column], "--", label=f"{rate:.0%} skimmed, FLOPs", **style)
    axes.set(xscale="log", xlabel="d", ylabel="Gain on Flax's LSTM, one thread", ylim=(0, None))
    axes.set_xticks(widths, map(str, widths))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("plot", help="an image file to write")
    draw(parser.parse_args().plot)
