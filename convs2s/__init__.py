"""ConvS2S: sequence to sequence learning with gated convolutions in place of recurrence."""

from convs2s.architecture import ARCHITECTURES, Architecture, Layer
from convs2s.decoding.loop import Hypotheses, search
from convs2s.decoding.options import SearchOptions
from convs2s.layers import Attention, Embedding, Encoded, GatedConv, Linear, fold_weight_norm
from convs2s.model import ConvS2S, Decoded, Decoder, Encoder, blank_frames, shift_right
from convs2s.symbols import EOS, PAD, UNK

__all__ = [
    "ARCHITECTURES",
    "EOS",
    "PAD",
    "UNK",
    "Architecture",
    "Attention",
    "ConvS2S",
    "Decoded",
    "Decoder",
    "Embedding",
    "Encoded",
    "Encoder",
    "GatedConv",
    "Hypotheses",
    "Layer",
    "Linear",
    "SearchOptions",
    "blank_frames",
    "fold_weight_norm",
    "search",
    "shift_right",
]
