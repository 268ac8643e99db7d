"""Skim-RNN: an LSTM or GRU that hands unimportant tokens to a small cell."""

from skim.flops import Flops
from skim.layers import Bidirectional, SkimGRU, SkimLSTM
from skim.trace import Trace, temperature

__all__ = ["Bidirectional", "Flops", "SkimGRU", "SkimLSTM", "Trace", "temperature"]
