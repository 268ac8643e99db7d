"""A translator, with its beam search, as a program for `gatework export`."""

import dataclasses

import jax
import numpy as np
from ml_collections import ConfigDict

from convs2s.answers import Dial
from convs2s.decoding.loop import search
from convs2s.layers import fold_weight_norm
from convs2s.symbols import PAD
from convs2s.translator import Translator
from gatework.task import Params, Program

_USUAL_LENGTH = 255
_UNSUPPORTED = ("sample", "prefix", "prefix_column", "ensemble", "replace_unknown", "lexicon")


def export_fields(config: ConfigDict, on_cpu: bool) -> dict[str, str | None]:
    """See `gatework.task.Exportable`."""
    return {"compute.dtype": None if on_cpu else config.compute.dtype}


def program(model: Translator, length: int | None) -> Program:
    """See `gatework.task.Exportable`."""
    if unsupported := [name for name in _UNSUPPORTED if model.decode[name]]:
        raise ValueError(f"An exported model has no decode.{unsupported[0]}; turn it off.")
    longest, options = model.network.architecture.longest_source, Dial(model.decode).search
    if length and length > longest:
        raise ValueError(f"--length is {length}, and the model holds {longest} source tokens.")

    def translate(params: Params, inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        found = search(model.network, {"params": params}, inputs["source"], options)
        return {name: array for name, array in found._asdict().items() if array is not None}

    return Program(
        translate,
        {"source": ((min(length or _USUAL_LENGTH, longest) + 1,), np.int32)},
        rows=64,
        recipe={"search": dataclasses.asdict(options)},
        runner="convs2s.standalone",
        files=model.assets,
        padding=PAD,
        prepare=fold_weight_norm,
    )
