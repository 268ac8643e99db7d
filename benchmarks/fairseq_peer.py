"""fairseq's side of `convs2s_fairseq.py`, which runs this file in fairseq's own environment.

It answers each JSON line on stdin, {"texts": [...], "beam": K, "batch": B}, with the translations.
"""

import functools
import json
import sys
from typing import Any

from fairseq.models.fconv import FConvModel
from fairseq.modules import BeamableMM


@functools.cache
def load(folder: str, beam: int) -> Any:
    """The model, with its weight norm folded and its attention set up for this beam."""
    options = {"tokenizer": "moses", "bpe": "subword_nmt", "source_lang": "de", "target_lang": "en"}
    hub = FConvModel.from_pretrained(folder, "model.pt", folder, **options).eval()
    hub.cfg.dataset.max_tokens = None
    for module in hub.modules():
        if isinstance(module, BeamableMM):
            module.set_beam_size(beam)
    return hub


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        model = load(sys.argv[1], request["beam"])
        model.cfg.dataset.batch_size = request["batch"]
        print("=" + json.dumps(model.translate(request["texts"], request["beam"])), flush=True)
