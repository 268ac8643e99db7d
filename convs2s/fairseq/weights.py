"""Turns an `fconv` checkpoint into an `Architecture` and the parameters of `ConvS2S`."""

import dataclasses
import re
from typing import Any

import numpy as np
from flax import traverse_util

from convs2s.architecture import ARCHITECTURES, Architecture
from convs2s.fairseq.checkpoint import Checkpoint
from convs2s.layers import column_norms

_MODULES = {
    r"embed_(tokens|positions)$": r"embed.\1",
    r"fc1": "input",
    r"fc2": "output",
    r"fc3": "logits",
    r"convolutions\.": "conv_",
    r"projections\.": "projection_",
    r"attention\.": "attention_",
    r"in_projection": "query",
    r"out_projection": "output",
}
_NOT_WEIGHTS = ("version", "_linearized_weight")


def architecture_of(checkpoint: Checkpoint) -> Architecture:
    """Sizes come from the arrays. Only the settings tell the residual spans."""
    settings, arrays = checkpoint
    name = str(settings.get("arch", "fconv"))
    is_translator = name.startswith("fconv") and not name.startswith(("fconv_lm", "fconv_self"))
    if not is_translator or "encoder.embed_tokens.weight" not in arrays:
        raise ValueError(
            f"The checkpoint's architecture is {name!r:.60}; only fconv translation models can be "
            "imported."
        )
    if (constant := settings.get("normalization_constant", 0.5)) != 0.5:
        raise ValueError(f"normalization_constant is {constant!r:.60}; only 0.5 can be imported.")
    preset = ARCHITECTURES.get(name, Architecture())
    source_positions, features = _shape(arrays, "encoder.embed_positions.weight")
    architecture = dataclasses.replace(
        preset,
        encoder=settings.get("encoder_layers", preset.encoder),
        decoder=settings.get("decoder_layers", preset.decoder),
        attention=settings.get("decoder_attention", True),
        features=features,
        output_features=_shape(arrays, "decoder.fc2.bias", 1)[0],
        tied=bool(settings.get("share_input_output_embed")),
        source_positions=source_positions,
        target_positions=_shape(arrays, "decoder.embed_positions.weight")[0],
    )
    for side in ("encoder", "decoder"):  # Tracing layers that are not there could take minutes.
        _shape(arrays, f"{side}.convolutions.{len(getattr(architecture, side)) - 1}.bias", 1)
    return architecture


def vocabulary_sizes(checkpoint: Checkpoint) -> list[int]:
    """Of the source and the target, with the four special symbols."""
    sides = ("encoder", "decoder")
    return [_shape(checkpoint.arrays, f"{side}.embed_tokens.weight")[0] for side in sides]


def _shape(arrays: dict[str, np.ndarray], name: str, rank: int = 2) -> tuple[int, ...]:
    if name not in arrays or arrays[name].ndim != rank:
        raise ValueError(f"The checkpoint lacks {name}, or has it in another form.")
    return arrays[name].shape


def params_of(arrays: dict[str, np.ndarray], tied: bool) -> dict[str, Any]:
    """Our tree of parameters, from arrays by fairseq's names."""
    modules: dict[str, dict[str, np.ndarray]] = {}
    for name, array in arrays.items():
        module, _, part = name.rpartition(".")
        if part in _NOT_WEIGHTS:
            continue
        if not np.isfinite(array).all():
            raise ValueError(f"The checkpoint's {name} is not finite; its training diverged.")
        for theirs, ours in _MODULES.items():
            module = re.sub(theirs, ours, module)
        modules.setdefault(module, {})[part] = array

    params = {}
    for module, parts in modules.items():
        try:
            if ".embed." in module:
                params[module] = parts["weight"]
            elif tied and module == "decoder.logits":
                params["decoder.logits_bias"] = parts["bias"]
            else:
                params |= {f"{module}.{name}": array for name, array in _layer(parts).items()}
        except (KeyError, ValueError):
            shapes = {part: array.shape for part, array in parts.items()}
            raise ValueError(
                f"The checkpoint's {module} is not fconv's: it has {shapes}."
            ) from None
    return traverse_util.unflatten_dict(params, sep=".")


def _layer(parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A kernel `[..., out]` with a scale for each output, however the file normalised it."""
    if "weight" in parts:  # Folded for generation.
        kernel, scale = parts["weight"], None
    else:
        kernel, scale = parts["weight_v"], parts["weight_g"]
        if kernel.ndim == 3 and scale.shape != (1, 1, kernel.shape[2]):
            # Until December 2017, the decoder's convolutions had a scale for each tap.
            norms = np.sqrt(np.square(kernel).sum((1, 2), keepdims=True))
            kernel, scale = kernel * scale / norms, None
    kernel = kernel.T if kernel.ndim == 2 else kernel
    scale = column_norms(kernel) if scale is None else scale.ravel()
    # An output whose weights are all zero has no direction, and would divide by zero.
    is_zero = column_norms(kernel) == 0
    return {
        "kernel": np.where(is_zero, 1, kernel),
        "scale": scale * ~is_zero,
        "bias": parts["bias"],
    }
