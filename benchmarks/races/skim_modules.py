"""`SkimLSTM` against other LSTMs, for the outputs of all steps and for their gradient."""

import argparse
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from timing import race

from races.lstms import Workload
from races.modules import compiled, raced, use_8_devices
from races.rows import LEVEL, SKIM_TRAINING, Row, skim_target

_OTHERS = "onnxruntime or torch"


def inference(args: argparse.Namespace) -> Iterator[Row]:
    """Sizes are batch, steps and width. The first six have targets at 90% skimmed."""
    for rows, on_flax in ((1, 4), (128, 3)):
        for width in (100, 200, 512):
            targets = (LEVEL, LEVEL) if width == 100 else (on_flax, 2)
            yield from _at_rates((rows, 256, width), (0, 0.9), *targets)
    for size in ((3, 301, 129), (13, 100, 333), (40, 77, 150)):
        yield from _at_rates(size, (0, 0.3, 0.6, 0.9, 0.99), LEVEL, LEVEL)
    for small, large in [((1, 1000, 300), (1, 10_000, 300)), ((1000, 23, 75), (10_000, 23, 75))]:
        (tenth,), (row,) = (_at_rates(size, [0.9], LEVEL, LEVEL) for size in (small, large))
        yield from (tenth, row.tenfold(tenth))


def training(args: argparse.Namespace) -> Iterator[Row]:
    """The gradient of the weights and the inputs, with Gumbel noise."""
    for size in ((1, 100, 129), (13, 77, 150), (64, 40, 100), (32, 400, 256), (250, 31, 333)):
        work = Workload(*size)
        apply = functools.partial(work.layer.apply, train=True, rngs={"skim": jax.random.key(0)})
        ours, flax = compiled(_gradient(apply), work.variables, work.x), work.flax(_gradient)
        yield raced(_name(size), 3 * work.flops(0), ours, {"Flax": flax}, {"Flax": SKIM_TRAINING})


def on_8_devices(args: argparse.Namespace) -> Iterator[Row]:
    """Each device runs its own rows, under `shard_map`."""
    mesh, work = use_8_devices(), Workload(*(size := (200, 77, 150)))
    thresholds = {rate: work.threshold(rate) for rate in (0, 0.9)}
    work.x = jax.device_put(work.x, NamedSharding(mesh, rows := P("expert")))
    work.variables, work.cell = jax.device_put(
        (work.variables, work.cell), NamedSharding(mesh, P())
    )
    for rate, threshold in thresholds.items():
        apply = functools.partial(work.layer.apply, threshold=threshold)
        by_rows = jax.shard_map(apply, mesh=mesh, in_specs=(P(), rows), out_specs=rows)
        ours, name = compiled(by_rows, work.variables, work.x), f"{_name(size)}, {rate:.0%} skimmed"
        yield raced(
            name, work.flops(rate), ours, {"Flax": work.flax()}, {"Flax": skim_target(rate)}
        )


def _at_rates(
    size: tuple[int, int, int], rates: Sequence[float], on_flax: float, on_others: float
) -> Iterator[Row]:
    """The two targets are for 90% skimmed and more."""
    work = Workload(*size)
    ours, rivals = dict(zip(rates, work.ours(rates), strict=True)), {"Flax": work.flax()}
    if on_cpu := jax.default_backend() == "cpu":
        for threads in {1, os.cpu_count() or 1}:
            rivals[f"{_OTHERS}: onnxruntime {threads}"] = work.onnxruntime(threads)
            rivals[f"{_OTHERS}: torch {threads}"] = work.torch(threads)
        want = rivals["Flax"]()
        for name, call in (rivals | ({"ours": ours[0]} if 0 in ours else {})).items():
            np.testing.assert_allclose(call(), want, atol=1e-4, err_msg=name)
    times = race({f"ours {rate}": call for rate, call in ours.items()} | rivals, seconds=0.1)
    for rate, program in ours.items():
        name = f"{_name(size)}, {rate:.0%} skimmed"
        row = Row(name, times[f"ours {rate}"], *program[1:], work.flops(rate))
        targets = {"Flax": on_flax if rate >= 0.9 else skim_target(rate)}
        yield row.against_each(
            times, targets | ({_OTHERS: on_others} if on_cpu and rate >= 0.9 else {})
        )


def _gradient(apply: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda variables, x: (apply(variables, x) ** 2).sum(), (0, 1))


def _name(size: Sequence[int]) -> str:
    return " x ".join(f"{number:,}" for number in size)
