"""The settings of a search."""

import dataclasses
import math
import numbers
from typing import Any

import jax.numpy as jnp

_USUAL_CAP = 200
_MAX_BEAM = 1000


@dataclasses.dataclass(frozen=True)
class SearchOptions:
    """How to search. Lengths count tokens, without the EOS.

    Attributes:
        beam: hypotheses kept for each sentence; 1 is greedy. With `sample`, the number of samples.
        nbest: hypotheses returned, at most `beam`.
        length_penalty: a score is the log-probability over (length + 1) to this power.
        unknown_penalty: taken from the log-probability of each UNK.
        min_length: EOS is banned before it.
        max_length: EOS is forced there. None means 200, or twice the source if that is more. The
            position table bounds either.
        max_length_ratio: adds this many times the source's length, with its EOS, to `max_length`.
        no_repeat_ngram: no run of this many tokens occurs twice; 0 allows all.
        temperature: divides the logits.
        sample: draws each token at random, in place of the beam search.
        top_k: draws from this many of the likeliest tokens; 0 means all.
        top_p: draws from the fewest likeliest tokens that have this much probability. If under 1,
            it takes precedence over `top_k`.
        details: also returns each token's score and source position.
    """

    beam: int = 5
    nbest: int = 1
    length_penalty: float = 1.0
    unknown_penalty: float = 0.0
    min_length: int = 1
    max_length: int | None = None
    max_length_ratio: float = 0.0
    no_repeat_ngram: int = 0
    temperature: float = 1.0
    sample: bool = False
    top_k: int = 0
    top_p: float = 1.0
    details: bool = False

    def __post_init__(self) -> None:
        self._check("beam", numbers.Integral, 1, _MAX_BEAM)
        self._check("nbest", numbers.Integral, 1, self.beam, ", which is the beam")
        for name in ("min_length", "no_repeat_ngram", "top_k"):
            self._check(name, numbers.Integral, 0, 10**6)
        if self.max_length is not None:
            self._check("max_length", numbers.Integral, max(self.min_length, 1), 10**6)
        self._check("length_penalty", numbers.Real, -10, 10)
        self._check("unknown_penalty", numbers.Real, -1000, math.inf)
        self._check("max_length_ratio", numbers.Real, 0, 1000)
        self._check("temperature", numbers.Real, 1e-3, 1000)
        self._check("top_p", numbers.Real, 1e-6, 1)
        if self.sample not in (True, False):
            raise ValueError(f"sample is {self.sample!r}; use True or False.")
        if not self.sample and (self.top_k or self.top_p < 1):
            raise ValueError("top_k and top_p apply to sampling only; set sample to True.")

    def _check(self, name: str, kind: Any, low: float, high: float, note: str = "") -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not (isinstance(value, kind) and low <= value <= high):
            noun = "a whole number" if kind is numbers.Integral else "a number"
            raise ValueError(f"{name} is {value!r}; use {noun} from {low} to {high}{note}.")

    def caps(self, source_lengths: Any, longest: int) -> Any:
        """The most tokens for each source, from a decoder that holds `longest`."""
        if self.min_length > longest:
            raise ValueError(
                f"min_length is {self.min_length}, and the model holds {longest} tokens; lower it."
            )
        base = self.max_length or jnp.maximum(2 * source_lengths, _USUAL_CAP)
        caps = base + jnp.asarray(self.max_length_ratio * source_lengths).astype(jnp.int32)
        return jnp.clip(caps, self.min_length, longest)
