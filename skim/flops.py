"""Counts the work of a Skim-RNN: its matmuls, at two FLOPs for each multiply-add.

For one token, with G gates, E input features and D state features:

    a cell that writes W entries    2 G W (E + D)        a small cell reads all of h too
    the gate over L small cells     2 (1 + L) (E + D)    paid for every token
"""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from skim.cells import Cells


class Flops(NamedTuple):
    """The work `used`, and what a `plain` RNN of the same width needs for the same tokens."""

    used: int
    plain: int

    @property
    def reduction(self) -> float:
        """The paper's Flop-R."""
        return self.plain / self.used if self.used else 1.0


def count(cells: Cells, input_features: int, features: int, tokens: ArrayLike) -> Flops:
    """The work when the big cell takes `tokens[0]` tokens, and small cell `i` takes `tokens[i]`."""
    tokens = np.asarray(tokens, np.int64)
    widths = np.array([features, *cells.small])
    if tokens.shape != widths.shape:
        raise ValueError(f"Give a number of tokens for each of {len(widths)} cells, not {tokens}.")
    column, gates = 2 * (input_features + features), len(cells.kind.gates)
    gate = len(widths) if cells.small else 0
    return Flops(
        used=int(column * (tokens @ (gates * widths + gate))),
        plain=int(column * tokens.sum() * gates * features),
    )
