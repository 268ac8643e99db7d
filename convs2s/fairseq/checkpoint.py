"""Reads the settings and arrays of a fairseq checkpoint of any era, and runs no code from it."""

import argparse
import re
import textwrap
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from gatework import storage

# What may stand beside the weights in a file. Each is read as an inert stand-in.
_BOOKKEEPING = [
    *(
        f"{module}.{name}"
        for module in ("fairseq.meters", "fairseq.logging.meters")
        for name in ("AverageMeter", "TimeMeter", "StopwatchMeter")
    ),
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
]
_PLAIN = (str, bool, int, float)
# Half precision gives 0.5, or up to 1 with embeddings that are stored once and used twice.
_MOST_VALUES_PER_BYTE = 2


class Checkpoint(NamedTuple):
    """A model's command-line settings, and its float32 arrays by fairseq's names."""

    settings: dict[str, Any]
    arrays: dict[str, np.ndarray]


class _Inert:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read(path: epath.Path) -> Checkpoint:
    """Raises ValueError if the file is damaged, holds more than data, or is not fairseq's."""
    try:
        import torch
    except ImportError:
        raise ValueError(
            "Reading a fairseq checkpoint needs torch; install gatework with the extra 'fairseq'."
        ) from None

    allowed: list[Any] = [argparse.Namespace, dict, (lambda *_: {}, "collections.defaultdict")]
    allowed += [(type("Inert", (_Inert,), {}), name) for name in _BOOKKEEPING]
    try:
        with (
            storage.reading(path) as file,
            torch.serialization.safe_globals(allowed),
            warnings.catch_warnings(action="ignore"),  # Of old containers, which users cannot mend.
        ):
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive or pickle raises almost any kind.
        raise _unreadable(path, error) from None

    state = saved.get("model") if isinstance(saved, Mapping) else None
    if not (isinstance(state, Mapping) and (settings := _settings(saved))):
        raise ValueError(f"{path} is not a fairseq checkpoint: it lacks a model or its settings.")

    def is_plain(tensor: Any) -> bool:
        return tensor.layout == torch.strided and tensor.is_cpu and tensor.is_floating_point()

    tensors = {str(name): t for name, t in state.items() if torch.is_tensor(t) and is_plain(t)}
    # A view can claim any size over a few stored bytes.
    if sum(t.numel() for t in tensors.values()) > _MOST_VALUES_PER_BYTE * path.stat().length:
        raise ValueError(f"{path} claims more weights than its size can hold, so it is refused.")
    return Checkpoint(settings, {name: t.detach().float().numpy() for name, t in tensors.items()})


def _settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the task and the model: in `args` until 0.10, and then in `cfg`."""
    sections = saved["cfg"] if isinstance(saved.get("cfg"), Mapping) else {}
    settings: dict[str, Any] = {}
    for section in (saved.get("args"), sections.get("task"), sections.get("model")):
        values = vars(section) if isinstance(section, argparse.Namespace) else section
        if isinstance(values, Mapping):
            settings |= {name: value for name, value in values.items() if type(value) in _PLAIN}
    return settings


def _unreadable(path: epath.Path, error: Exception) -> ValueError:
    # torch's own message advises turning the protection off, so it is not passed on.
    if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
        return ValueError(
            f"{path} is refused: it asks for {refused[1]}, and loading that could run code. If you "
            "trust the file, save its 'model' and its settings again as plain data."
        )
    cause = "" if "weights_only" in str(error) else textwrap.shorten(str(error), 100)
    return ValueError(
        f"Cannot read {path} ({cause or type(error).__name__}). It is truncated, damaged or not a "
        "PyTorch file; fetch it again, and unpack any archive."
    )
