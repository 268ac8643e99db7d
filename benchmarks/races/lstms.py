"""`SkimLSTM` and the LSTMs of Flax, onnxruntime and torch, with the same random weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import onnx
import onnxruntime
import torch

import skim
from races.modules import Compiled, compiled

SMALL_FEATURES = 10

Call = Callable[[], Any]


class Workload:
    """Random inputs as wide as the state, and a fresh layer whose threshold sets the skim rate."""

    def __init__(self, batch: int, steps: int, width: int) -> None:
        self.width, self.layer = width, skim.SkimLSTM(width, SMALL_FEATURES)
        self.x = jax.random.normal(jax.random.key(0), (batch, steps, width))
        self.variables = jax.jit(self.layer.init)(jax.random.key(1), self.x[:1, :1])
        self.cell = self.variables["params"]["big"]
        self._apply = jax.jit(self.layer.apply, static_argnames="return_trace")

    def threshold(self, rate: float) -> float:
        """The one at which the layer skims `rate` of the tokens."""
        low, high = 0.0, 1.0
        for _ in range(20):
            threshold = (low + high) / 2 if rate else 1.0
            _, trace = self._apply(self.variables, self.x, threshold=threshold, return_trace=True)
            if abs(trace.skim_rate - rate) < 0.002:
                break
            low, high = (threshold, high) if trace.skim_rate > rate else (low, threshold)
        np.testing.assert_allclose(trace.skim_rate, rate, atol=0.01)
        return threshold

    def ours(self, rates: Sequence[float]) -> list[Compiled]:
        """One program, at each of these skim rates."""
        thresholds = [np.float32(self.threshold(rate)) for rate in rates]
        program = compiled(
            lambda variables, x, threshold: self.layer.apply(variables, x, threshold=threshold),
            *(self.variables, self.x, thresholds[0]),
        )
        run = functools.partial(program.call.func, self.variables, self.x)
        return [program._replace(call=functools.partial(run, each)) for each in thresholds]

    def flax(self, wrap: Callable[[Any], Any] = lambda apply: apply) -> Compiled:
        """`OptimizedLSTMCell` in `nn.RNN`."""
        apply = nn.RNN(nn.OptimizedLSTMCell(self.width)).apply
        return compiled(wrap(apply), {"params": {"cell": self.cell}}, self.x)

    def flops(self, rate: float) -> float:
        """At this skim rate."""
        tokens = self.x.shape[0] * self.x.shape[1] * np.array([1 - rate, rate])
        return self.layer.flops(self.width, np.rint(tokens)).used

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
