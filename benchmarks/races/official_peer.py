"""The official V-MoE's side of the races. As a script, it is the shortest use of that model.

    python official_peer.py MODEL.msgpack DISPATCHER FOLDER_OR_IMAGE

The checkouts must be on the path, and their model code needs `cachetools`.
"""

import json
import logging
import pathlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import serialization
from PIL import Image

# The dispatcher and whether it uses bfloat16. The configs that were published have the first.
DISPATCHERS = {
    "published": ("einsum", True),
    "indices, bfloat16": ("indices", True),
    "indices, float32": ("indices", False),
}
_BATCH = 256


def build(fields: Mapping[str, Any], dispatcher: str, train: bool = False) -> Any:
    """The official model, from the fields that `official.fields_of` gives."""
    from vmoe.nn.vit_moe import VisionTransformerMoe

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each rounded capacity.
    fields = json.loads(json.dumps(fields))
    name, bfloat16 = DISPATCHERS[dispatcher]
    fields["encoder"]["moe"]["router"]["dispatcher"] |= {"name": name, "bfloat16": bfloat16}
    return VisionTransformerMoe(**fields, deterministic=not train)


def predictor(saved: Mapping[str, Any], dispatcher: str) -> Callable[[Sequence[str]], list[str]]:
    """From image files to labels, by Pillow and in batches, with what `official.saved` gives."""
    about = json.loads(saved["about"])
    apply = jax.jit(lambda *inputs: build(about["fields"], dispatcher).apply(*inputs)[0].argmax(-1))
    variables, side = jax.device_put({"params": saved["params"]}), about["image_size"]

    def predict(files: Sequence[str]) -> list[str]:
        rows, found = _BATCH if len(files) > about["group_images"] else about["group_images"], []
        for start in range(0, len(files), rows):
            batch = np.zeros((rows, side, side, 3), np.float32)
            for row, file in enumerate(files[start : start + rows]):
                batch[row] = Image.open(file).convert("RGB").resize((side, side))
            found.append(apply(variables, batch / 127.5 - 1))
        return [about["classes"][index] for index in np.concatenate(found)[: len(files)]]

    return predict


if __name__ == "__main__":
    model, dispatcher, path = pathlib.Path(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3])
    files = list(map(str, sorted(path.rglob("*.jpg")) if path.is_dir() else [path]))
    labels = predictor(serialization.msgpack_restore(model.read_bytes()), dispatcher)(files)
    print("\n".join(labels))
