"""fairseq's side of the races, which `fairseq_client.py` runs in fairseq's own environment.

It answers each JSON line on stdin: the name of a function here, and its arguments.
"""

import functools
import json
import pathlib
import sys
from typing import Any

import torch
from fairseq.checkpoint_utils import load_model_ensemble
from fairseq.models.fconv import FConvModel
from fairseq.modules import BeamableMM

FOLDER = pathlib.Path(sys.argv[1])


@functools.cache
def _hub() -> Any:
    """The model, with its weight norm folded."""
    options = {"source_lang": "de", "target_lang": "en"}
    if (FOLDER / "bpecodes").exists():
        options |= {"tokenizer": "moses", "bpe": "subword_nmt"}
    hub = FConvModel.from_pretrained(str(FOLDER), "model.pt", str(FOLDER), **options).eval()
    hub.cfg.dataset.max_tokens = None
    return hub.to("cuda" if torch.cuda.is_available() else "cpu")


@functools.cache
def _trainable() -> Any:
    (model,), _ = load_model_ensemble([str(FOLDER / "model.pt")], {"data": str(FOLDER)})
    return model.eval().to(_hub().device)


def translate(texts: list[str], beam: int, batch: int, **options: Any) -> list[str]:
    """With the attention set up for this beam."""
    hub = _hub()
    hub.cfg.dataset.batch_size = batch
    for module in hub.modules():
        if isinstance(module, BeamableMM):
            module.set_beam_size(beam)
    return hub.translate(texts, beam, **options)


def gradient(tokens: list[list[int]]) -> float:
    """Of the cross-entropy, with `tokens` as both source and target, and without dropout."""
    model, ids = _trainable(), torch.tensor(tokens, device=_hub().device)
    model.zero_grad()
    logits, _ = model(ids, torch.full([len(ids)], ids.shape[1]), ids)
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())
    loss.backward()
    return loss.item()


if __name__ == "__main__":
    for name, arguments in map(json.loads, sys.stdin):
        result = {"translate": translate, "gradient": gradient}[name](**arguments)
        print("=" + json.dumps(result), flush=True)
