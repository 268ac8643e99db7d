"""`gatework import fairseq`: see `gatework.importing.Importer`."""

import argparse
import logging
from collections.abc import Sequence

from etils import epath

from convs2s.fairseq import checkpoint as checkpoints
from convs2s.fairseq import text_files, weights
from convs2s.fairseq.text_files import Dictionary
from convs2s.task import architecture_asset
from convs2s.text.tokenisers import Scheme, to_assets
from gatework import config as configs
from gatework.data import folders
from gatework.importing import Imported
from gatework.workdir import PathLike, absolute

log = logging.getLogger("gatework.convs2s")

_USUAL_NAMES = ("model.pt", "checkpoint_best.pt")
# How Moses' "@-@" starts, whole or cut by BPE.
_SPLIT_HYPHEN = {"@-@", "@-@@", "@@@"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The options of `convert`."""
    parser.add_argument("--dicts", help="the folder of dict.*.txt (default: beside the .pt)")
    parser.add_argument("--source", help="the source language, if the checkpoint names none")
    parser.add_argument("--target", help="the target language, likewise")
    parser.add_argument("--bpe-codes", help="subword-nmt or fastBPE merges (default: bpecodes)")
    parser.add_argument("--sentencepiece", help="a SentencePiece model")
    parser.add_argument(
        "--pretokenized", action="store_true", help="input and output are pieces between spaces"
    )
    parser.add_argument("--lowercase", action="store_true", help="the model knows no capitals")


def convert(
    path: str,
    /,
    *,
    dicts: PathLike | None = None,
    source: str | None = None,
    target: str | None = None,
    bpe_codes: PathLike | None = None,
    sentencepiece: PathLike | None = None,
    pretokenized: bool = False,
    lowercase: bool = False,
) -> Imported:
    """Reads the `.pt` file at `path`, or the one in that folder."""
    if sum(map(bool, (bpe_codes, sentencepiece, pretokenized))) > 1:
        raise ValueError("Give only one of --bpe-codes, --sentencepiece and --pretokenized.")
    file = _find_checkpoint(absolute(path))
    checkpoint = checkpoints.read(file)
    architecture = weights.architecture_of(checkpoint)
    folder = absolute(dicts) if dicts else file.parent
    dictionaries = text_files.find_dictionaries(
        folder,
        weights.vocabulary_sizes(checkpoint),
        [source or "", target or ""],
        [str(checkpoint.settings.get(f"{side}_lang", "")) for side in ("source", "target")],
    )

    scheme, splitter = Scheme("words", [each.language for each in dictionaries], lowercase), b""
    beside = [each / "bpecodes" for each in (folder, file.parent) if (each / "bpecodes").exists()]
    if sentencepiece:
        scheme, splitter = (
            scheme._replace(kind="sentencepiece"),
            absolute(sentencepiece).read_bytes(),
        )
    elif bpe_codes or (beside and not pretokenized):
        # A model that never saw a split hyphen would read each one as unknown.
        splits = not _SPLIT_HYPHEN.isdisjoint(dictionaries[0].words)
        scheme = scheme._replace(kind="bpe", split_hyphens=splits)
        splitter = text_files.read_codes(absolute(bpe_codes or beside[0]))
    if not pretokenized:
        _check_pieces(dictionaries, scheme.kind)
    if not lowercase and not any(word != word.lower() for word in dictionaries[0].words):
        log.info("%s has no capitals. If your text does, use --lowercase.", dictionaries[0].path)

    config = configs.load("convs2s/parallel")
    words = [each.words for each in dictionaries]
    assets = to_assets(scheme, words, [splitter] * 2) | architecture_asset(architecture)
    log.info("Importing %s, which translates %s to %s.", file, *scheme.languages)
    return Imported(config, assets, weights.params_of(checkpoint.arrays, architecture.tied))


def _find_checkpoint(path: epath.Path) -> epath.Path:
    if not path.exists():
        raise ValueError(f"{path} does not exist; name a .pt file, or its folder.")
    if not path.is_dir():
        return path
    files = [file for file in folders.entries(path) if file.suffix.lower() == ".pt"]
    files = [file for file in files if file.name in _USUAL_NAMES] or files
    if len(files) != 1:
        found = ", ".join(file.name for file in files[:10]) or "no .pt file"
        raise ValueError(f"{path} holds {found}; name the one .pt file to import.")
    return files[0]


def _check_pieces(dictionaries: Sequence[Dictionary], kind: str) -> None:
    """Text cut in another way than the dictionary's would be translated badly, without an error."""
    for dictionary in dictionaries:
        words = dictionary.words
        marked = {
            "bpe": sum(word.endswith("@@") for word in words),
            "sentencepiece": sum(word.startswith("▁") for word in words),
        }
        for needed, flag in (("bpe", "--bpe-codes"), ("sentencepiece", "--sentencepiece")):
            if marked[needed] > len(words) / 100 and kind != needed:
                raise ValueError(
                    f"{dictionary.path} holds subwords; give the file that cuts them as {flag}, or "
                    "use --pretokenized for text that is cut already."
                )
