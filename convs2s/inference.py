"""Runs the search over a stream of sentences, in a few shapes and on all local devices.

Axes: N sentences, S source positions, P prefix positions.
"""

import collections
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from convs2s.decoding.loop import Hypotheses, search
from convs2s.decoding.options import SearchOptions
from convs2s.layers import fold_weight_norm
from convs2s.model import ConvS2S
from convs2s.symbols import PAD
from gatework.task import Params

# A call takes sources of one of these widths, in one of these counts. Padding costs little, since
# the search skips empty rows and the encoder skips pads; a new shape costs a compilation.
_WIDTHS = (64, 128, 256, 512, 1024)
_COUNTS = (1, 8, 32, 128, 512)
_TOKENS_PER_CALL = 32_768


class Request(NamedTuple):
    """One sentence to translate.

    Attributes:
        source: its tokens and then EOS; or nothing, to pass it over.
        prefix: the tokens that its translation must start with.
        number: its place in the stream, which seeds its samples.
        context: anything that the caller wants back with the result.
    """

    source: Sequence[int]
    prefix: Sequence[int]
    number: int
    context: Any


class Member:
    """A model, ready to search: its weight norm is folded once for each device that it runs on."""

    def __init__(self, model: ConvS2S, params: Params) -> None:
        self.model, self.params = model, params
        self._folded: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def variables(self, device: Any) -> Any:
        """For `search`."""
        with self._lock:
            if device not in self._folded:
                local = jax.tree.map(_local_copy, self.params)
                self._folded[device] = _fold({"params": jax.device_put(local, device)})
            return self._folded[device]


_fold = jax.jit(fold_weight_norm)


def _local_copy(array: Any) -> Any:
    # Each device of a mesh has every parameter, but not all devices are this host's.
    return array.addressable_data(0) if isinstance(array, jax.Array) else array


def translate(
    members: Sequence[Member],
    requests: Iterable[Request],
    options: SearchOptions,
    seed: int,
    devices: Sequence[jax.Device],
) -> Iterator[tuple[Request, Hypotheses | None]]:
    """Each request with its hypotheses, as NumPy arrays without the axis N, in order.

    If `requests` raises ValueError, all before that are answered first.
    """
    requests = iter(requests)
    widest = min(member.model.architecture.longest_source for member in members) + 1
    running: collections.deque[tuple[list[Request], list[Future]]] = collections.deque()
    counts: dict[int, int] = {}
    # This thread tokenises while others search. With two calls on each device, the small serial
    # operations of one overlap the matmuls of the other.
    workers = 2 * len(devices)
    with ThreadPoolExecutor(workers) as pool:
        for device in itertools.cycle(devices):
            chunk, failure = _next_chunk(requests)
            run = functools.partial(_run, members, options, seed, device)
            futures = [pool.submit(run, *call) for call in _plan(chunk, widest, counts)]
            running.append((chunk, futures))
            is_last = len(chunk) < _COUNTS[-1]
            while len(running) > (0 if is_last else workers):
                chunk, futures = running.popleft()
                found = collections.ChainMap(*(future.result() for future in futures))
                yield from ((request, found.get(request.number)) for request in chunk)
            if failure:
                raise failure
            if is_last:
                return


def _next_chunk(requests: Iterator[Request]) -> tuple[list[Request], ValueError | None]:
    chunk = []
    try:
        for request in itertools.islice(requests, _COUNTS[-1]):
            chunk.append(request)
    except ValueError as failure:
        return chunk, failure
    return chunk, None


def _plan(
    chunk: list[Request], widest: int, counts: dict[int, int]
) -> Iterator[tuple[list[Request], int, int]]:
    """The requests, count and width of each call. `counts` keeps each width's largest so far."""
    by_width = collections.defaultdict(list)
    for request in chunk:
        if request.source:
            by_width[min(_round_up(len(request.source), _WIDTHS), widest)].append(request)
    for width, requests in by_width.items():
        most = max(_TOKENS_PER_CALL // width, 1)
        counts[width] = max(min(_round_up(len(requests), _COUNTS), most), counts.get(width, 1))
        for start in range(0, len(requests), most):
            yield requests[start : start + most], counts[width], width


def _run(
    members: Sequence[Member],
    options: SearchOptions,
    seed: int,
    device: Any,
    requests: list[Request],
    count: int,
    width: int,
) -> dict[int, Hypotheses]:
    """The hypotheses of each request, by its number."""
    sources, prefixes, numbers, _ = zip(*requests, strict=True)
    prefix, keys = None, None
    if any(prefixes):
        prefix = _padded(prefixes, count, _round_up(max(map(len, prefixes)), _WIDTHS))
    if options.sample:
        keys = _keys(np.uint32(seed), _padded([numbers], 1, count)[0])
    models, variables = zip(*((m.model, m.variables(device)) for m in members), strict=True)
    source = _padded(sources, count, width)
    found = jax.device_get(search(models, variables, source, options, prefix=prefix, key=keys))
    return {
        number: Hypotheses._make(array if array is None else array[row] for array in found)
        for row, number in enumerate(numbers)
    }


@jax.jit
def _keys(seed: jax.Array, numbers: jax.Array) -> jax.Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)


def padded_alone(tokens: Sequence[int], longest: int) -> np.ndarray:
    """`[1, S]` one sentence, in one of a few widths that a table for `longest` tokens holds."""
    return _padded([tokens], 1, min(_round_up(len(tokens), _WIDTHS), longest + 1))


def _round_up(size: int, sizes: Sequence[int]) -> int:
    return next((each for each in sizes if each >= size), size + -size % sizes[-1])


def _padded(rows: Sequence[Sequence[int]], count: int, width: int) -> Any:
    array = np.full((count, width), PAD, np.int32)
    for index, row in enumerate(rows):
        array[index, : len(row)] = row
    return array
