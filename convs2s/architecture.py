"""The shape of a ConvS2S network, and the named ones of the paper (section 5) and of fairseq."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from convs2s.symbols import PAD

_MAX_LAYERS = 1000
_MAX_KERNEL = 128
_MAX_TEXT = 20_000


class Layer(NamedTuple):
    """One gated convolution.

    Attributes:
        span: how many layers back its residual comes from; 0 for none.
    """

    width: int
    kernel: int
    span: int = 1


Layers = str | Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that decides the parameters' shapes, but for the vocabularies.

    Layers and `attention` may be given as text, in fairseq's notation:

    >>> Architecture(encoder="[(64, 3)] + [(128, 1, 0)] * 2").encoder[-1]
    Layer(width=128, kernel=1, span=0)

    Attributes:
        encoder: `(width, kernel)` or `(width, kernel, span)` for each layer.
        decoder: likewise.
        attention: whether each decoder layer attends, or one flag for all.
        features: of the embeddings, keys and values.
        output_features: of the input to the softmax layer.
        tied: whether the softmax layer's matrix is the target embeddings.
        source_positions: rows in the position table, two of which no token reads.
        target_positions: likewise.
    """

    encoder: Layers = "[(512, 3)] * 20"
    decoder: Layers = "[(512, 3)] * 20"
    attention: bool | str | Sequence[bool] = True
    features: int = 512
    output_features: int = 256
    tied: bool = False
    source_positions: int = 1024
    target_positions: int = 1024

    def __post_init__(self) -> None:
        for side in ("encoder", "decoder"):
            object.__setattr__(self, side, as_layers(getattr(self, side), side))
        object.__setattr__(self, "attention", as_flags(self.attention, len(self.decoder)))
        if self.tied and self.output_features != self.features:
            raise ValueError(
                f"tied embeddings need output_features ({self.output_features}) to equal features "
                f"({self.features}); change one, or set tied to False."
            )
        if (rows := min(self.source_positions, self.target_positions)) < 4:
            raise ValueError(f"A position table of {rows} rows holds no word; use 4 or more.")

    @property
    def longest_source(self) -> int:
        """In tokens, without the eos."""
        return self.source_positions - PAD - 2

    @property
    def longest_target(self) -> int:
        """In tokens, without the eos."""
        return self.target_positions - PAD - 2


def as_layers(layers: Layers, name: str = "layers") -> tuple[Layer, ...]:
    """Checks a list of layers, or the text of one."""
    found = parse(layers) if isinstance(layers, str) else layers
    if not (isinstance(found, Sequence) and found and all(map(_is_layer, found))):
        raise ValueError(
            f"{name} is {layers!r:.200}; use a list of (width, kernel) or (width, kernel, span), "
            "such as [(256, 3)] * 4."
        )
    checked = tuple(Layer(*layer) for layer in found)
    for index, layer in enumerate(checked):
        if layer.kernel > _MAX_KERNEL:
            raise ValueError(
                f"Layer {index} of {name} has a kernel of {layer.kernel}; use at most "
                f"{_MAX_KERNEL}. The width comes first."
            )
        if layer.span > index + 1:
            raise ValueError(
                f"Layer {index} of {name} has span {layer.span}, which reaches back before the "
                f"input; use at most {index + 1}."
            )
    return checked


def _is_layer(layer: Any) -> bool:
    if not (isinstance(layer, Sequence) and len(layer) in (2, 3)):
        return False
    return all(type(n) is int and n >= least for n, least in zip(layer, (1, 1, 0), strict=False))


def as_flags(attention: bool | str | Sequence[bool], layers: int) -> tuple[bool, ...]:
    """Whether each of a decoder's layers attends."""
    flags = parse(attention) if isinstance(attention, str) else attention
    flags = flags if isinstance(flags, Sequence) else [flags] * layers
    if len(flags) != layers or not all(flag in (0, 1) for flag in flags) or not any(flags):
        raise ValueError(
            f"attention is {attention!r:.200}; use True, or a flag for each of the {layers} "
            "decoder layers, with at least one True."
        )
    return tuple(map(bool, flags))


def parse(text: str) -> Any:
    """The value of an expression of lists, tuples, whole numbers, flags, + and *. Nothing is run.

    >>> parse("[True] * 2 + [False]")
    (True, True, False)
    """
    try:
        if len(text) > _MAX_TEXT:
            raise ValueError("it is too long")
        return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(
            f"Cannot read the layers {text!r:.200} ({error}); use only lists, tuples, whole "
            "numbers, True, False, + and *."
        ) from None


def _value(node: ast.expr, depth: int = 0) -> Any:
    match node:
        case ast.Constant(value=int() as number):
            return number
        case ast.List(elts=items) | ast.Tuple(elts=items) if depth < 2:
            return tuple(_value(item, depth + 1) for item in items)
        case ast.BinOp(op=ast.Add() | ast.Mult() as operator):
            left, right = _value(node.left, depth), _value(node.right, depth)
            sizes = [len(side) if isinstance(side, tuple) else side for side in (left, right)]
            is_sum = isinstance(operator, ast.Add)
            limit = _MAX_LAYERS if tuple in (type(left), type(right)) else 2**31
            if (sum(sizes) if is_sum else sizes[0] * sizes[1]) > limit or max(sizes) > limit:
                raise ValueError("it is too large")
            return left + right if is_sum else left * right
    raise ValueError(f"it holds {ast.unparse(node):.40}")


_EN_DE = "[(512, 3)] * 9 + [(1024, 3)] * 4 + [(2048, 1)] * 2"
_EN_FR = "[(512, 3)] * 6 + [(768, 3)] * 4 + [(1024, 3)] * 3 + [(2048, 1), (4096, 1)]"

# fairseq's, whose widths differ from those in the paper's prose.
ARCHITECTURES = {
    "fconv": Architecture(),
    "fconv_iwslt_de_en": Architecture("[(256, 3)] * 4", "[(256, 3)] * 3", features=256),
    "fconv_wmt_en_ro": Architecture(output_features=512),
    "fconv_wmt_en_de": Architecture(_EN_DE, _EN_DE, features=768, output_features=512),
    "fconv_wmt_en_fr": Architecture(_EN_FR, _EN_FR, features=768, output_features=512),
}
