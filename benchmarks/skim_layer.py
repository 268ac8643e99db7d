"""Races `SkimLSTM` against the LSTMs of Flax, onnxruntime and torch. Needs the extra "benchmarks".

    python benchmarks/skim_layer.py [--sizes BATCH,STEPS,WIDTH ...]
    python benchmarks/skim_layer.py --plot=FILE.png

The first prints a Markdown table. The second draws the paper's figure 7, on one thread. All rivals
have the same random weights in their cell, and return the outputs of every step.
"""

import argparse
import functools
import os
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import numpy as np
import onnx
import onnxruntime
import torch
from timing import print_row, race

import skim

SMALL_FEATURES = 10
RATES = (0.9, 0.6, 0.0)
SIZES = [f"{batch},256,{width}" for batch in (1, 128) for width in (100, 200, 512)]
ODD_SIZES = ["1,2000,300", "8,100,333", "40,77,150"]

Call = Callable[[], Any]


class Workload:
    """Random inputs as wide as the state, and a fresh layer whose threshold sets the skim rate."""

    def __init__(self, batch: int, steps: int, width: int) -> None:
        self.width, self.layer = width, skim.SkimLSTM(width, SMALL_FEATURES)
        self.x = jax.random.normal(jax.random.key(0), (batch, steps, width))
        self.variables = jax.jit(self.layer.init)(jax.random.key(1), self.x[:1, :1])
        self.cell = self.variables["params"]["big"]
        self._apply = jax.jit(self.layer.apply, static_argnames="return_trace")

    def ours(self, rate: float) -> Call:
        """Skims `rate` of the tokens."""
        low, high = 0.0, 1.0
        for _ in range(20):
            threshold = (low + high) / 2 if rate else 1.0
            _, trace = self._apply(self.variables, self.x, threshold=threshold, return_trace=True)
            if abs(trace.skim_rate - rate) < 0.002:
                break
            low, high = (threshold, high) if trace.skim_rate > rate else (low, threshold)
        np.testing.assert_allclose(trace.skim_rate, rate, atol=0.01)
        return lambda: self._apply(self.variables, self.x, threshold=threshold).block_until_ready()

    def flax(self) -> Call:
        """`OptimizedLSTMCell` in `nn.RNN`."""
        apply = jax.jit(nn.RNN(nn.OptimizedLSTMCell(self.width)).apply)
        return lambda: apply({"params": {"cell": self.cell}}, self.x).block_until_ready()

    def torch(self, threads: int) -> Call:
        """`torch.nn.LSTM`, with time first as it prefers."""
        lstm, x = torch.nn.LSTM(self.width, self.width), torch.tensor(self._time_major())
        weights = map(torch.tensor, self._stacked("ifgo"))
        lstm.load_state_dict(dict(zip(lstm.state_dict(), weights, strict=True)))

        def call() -> np.ndarray:
            torch.set_num_threads(threads)
            with torch.inference_mode():
                return lstm(x)[0].numpy().swapaxes(0, 1)

        return call

    def onnxruntime(self, threads: int) -> Call:
        """ONNX's LSTM operator, with constant weights that it can pack ahead."""
        of_x, of_h, *biases = self._stacked("iofg")
        x, make = self._time_major(), onnx.helper
        constants = {"W": of_x, "R": of_h, "B": np.concatenate(biases)}
        graph = make.make_graph(
            [make.make_node("LSTM", ["x", *constants], ["y"], hidden_size=self.width)],
            "lstm",
            [make.make_tensor_value_info("x", onnx.TensorProto.FLOAT, x.shape)],
            [make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
            [onnx.numpy_helper.from_array(array[None], name) for name, array in constants.items()],
        )
        model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=9)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return lambda: session.run(None, {"x": x})[0][:, 0].swapaxes(0, 1)

    def _time_major(self) -> np.ndarray:
        return np.asarray(self.x).swapaxes(0, 1).copy()

    def _stacked(self, gates: str) -> list[np.ndarray]:
        """The kernels and then the biases of x and of h, with the gates in this order."""
        kernels = [np.vstack([self.cell[side + g]["kernel"].T for g in gates]) for side in "ih"]
        bias = np.concatenate([self.cell["h" + gate]["bias"] for gate in gates])
        return [*kernels, 0 * bias, bias]


def print_table(sizes: list[str]) -> None:
    """Milliseconds, and our gain at the highest rate. A peer counts at its best thread count."""
    rivals = ["Flax", "onnxruntime", "torch"]
    ours = [f"{rate:.0%} skimmed" for rate in RATES]
    gains = ["Gain on Flax", "Gain on the faster other", "Flax's time over ours at 0%"]
    print_row("Batch", "Steps", "d", *rivals, *ours, *gains, header=True)
    for size in sizes:
        work = Workload(*map(int, size.split(",")))
        calls = {"Flax": work.flax(), **dict(zip(ours, map(work.ours, RATES), strict=True))}
        for threads in {1, os.cpu_count() or 1}:
            calls[f"onnxruntime {threads}"] = work.onnxruntime(threads)
            calls[f"torch {threads}"] = work.torch(threads)
        for name, call in calls.items():
            if name not in ours[:-1]:
                np.testing.assert_allclose(call(), calls["Flax"](), atol=1e-4, err_msg=name)
        times = race(calls)
        best = {c: min(t for name, t in times.items() if name.startswith(c)) for c in rivals + ours}
        ratios = [
            best["Flax"] / best[ours[0]],
            min(best["onnxruntime"], best["torch"]) / best[ours[0]],
            best["Flax"] / best[ours[-1]],
        ]
        milliseconds = (f"{1e3 * seconds:.3g}" for seconds in best.values())
        print_row(*size.split(","), *milliseconds, *(f"{ratio:.2f}x" for ratio in ratios))


def draw(file: str) -> None:
    """Measured and theoretical gain against the width, for one sequence of 256 steps."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Before XLA sizes its thread pool.
    widths, rates = [50, 100, 200, 400, 800, 1600], [0.5, 0.7, 0.9]
    measured, theory = np.empty((2, len(widths), len(rates)))
    for row, width in enumerate(widths):
        work = Workload(1, 256, width)
        times = race({"Flax": work.flax(), **{str(rate): work.ours(rate) for rate in rates}}, 3)
        flops = functools.partial(work.layer.flops, width)
        measured[row] = [times["Flax"] / times[str(rate)] for rate in rates]
        theory[row] = [flops([round(100 * (1 - r)), round(100 * r)]).reduction for r in rates]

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


def main() -> None:
    """Prints the table, or draws the plot."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", default=SIZES + ODD_SIZES)
    parser.add_argument("--plot", help="an image file to write")
    args = parser.parse_args()
    if args.plot:
        draw(args.plot)
    else:
        print_table(args.sizes)


if __name__ == "__main__":
    main()
