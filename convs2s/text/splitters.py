"""The ways of cutting a text into pieces, and of putting pieces back together."""

import functools
import io
import unicodedata
from collections.abc import Sequence
from typing import Protocol

import sentencepiece

_REMEMBERED_WORDS = 100_000


class Splitter(Protocol):
    """Cuts and joins the text of one language."""

    def split(self, text: str) -> list[str]:
        """The pieces of a text whose words stand between single spaces."""

    def join(self, pieces: Sequence[str]) -> str:
        """The text of some pieces."""


class Words:
    """Splits at spaces."""

    def __init__(self, lowercase: bool) -> None:
        self._lowercase = lowercase

    def split(self, text: str) -> list[str]:
        return (text.lower() if self._lowercase else text).split()

    def join(self, pieces: Sequence[str]) -> str:
        return " ".join(pieces)


class SentencePieces:
    """Splits by a SentencePiece model.

    Attributes:
        pieces: all that the model has, but for its control symbols.
    """

    def __init__(self, model: bytes, lowercase: bool, compose: bool) -> None:
        try:
            self._model = sentencepiece.SentencePieceProcessor(model_proto=model)
            known = map(self._model.id_to_piece, range(len(self._model)))
            self.pieces = [piece for index, piece in enumerate(known) if self._is_text(index)]
        except RuntimeError:
            self.pieces = []
        if not self.pieces:
            raise ValueError("The SentencePiece model is damaged, or is not one; check the file.")
        self._lowercase, self._compose = lowercase, compose

    def _is_text(self, index: int) -> bool:
        return not (self._model.is_control(index) or self._model.is_unknown(index))

    def split(self, text: str) -> list[str]:
        text = unicodedata.normalize("NFC", text) if self._compose else text
        return self._model.encode(text.lower() if self._lowercase else text, out_type=str)

    def join(self, pieces: Sequence[str]) -> str:
        # The model decodes byte pieces, but leaves the mark of a space in any that it lacks.
        return " ".join(self._model.decode_pieces(list(pieces)).replace("▁", " ").split())


class MosesBpe:
    """Moses' tokeniser and then subword-nmt, as fairseq's released models expect."""

    def __init__(self, codes: bytes, language: str, lowercase: bool, split_hyphens: bool) -> None:
        try:
            import sacremoses
            from subword_nmt.apply_bpe import BPE
        except ImportError as error:
            raise ValueError(
                f"BPE codes need {error.name}; install gatework with the extra 'fairseq'."
            ) from None
        self._tokenise = functools.partial(
            sacremoses.MosesTokenizer(language).tokenize, aggressive_dash_splits=split_hyphens
        )
        self._detokenise = sacremoses.MosesDetokenizer(language).detokenize
        self._bpe = BPE(io.StringIO(codes.decode()))
        self._lowercase = lowercase

    def split(self, text: str) -> list[str]:
        if len(self._bpe.cache) > _REMEMBERED_WORDS:
            self._bpe.cache = {}  # It would grow with the input.
        # Lower case comes second, since Moses looks at capitals to tell where a sentence ends.
        words = self._tokenise(text)
        return self._bpe.segment_tokens([w.lower() for w in words] if self._lowercase else words)

    def join(self, pieces: Sequence[str]) -> str:
        return self._detokenise(f"{' '.join(pieces)} ".replace("@@ ", "").split())
