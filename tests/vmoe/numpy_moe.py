"""The expert layer, one token at a time in float64, sharing no code with the package."""

import math

import numpy as np


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def surviving_gates(gates, k, capacity_factor, batch_priority):
    """`gates [tokens, experts]` of one group, zeroed where the token does not reach the expert."""
    tokens, experts = gates.shape
    room = tokens
    if capacity_factor is not None:
        room = math.ceil(tokens * k * capacity_factor / experts)
        room += -room % 4
    order = sorted(range(tokens), key=lambda t: -gates[t].max() if batch_priority else t)
    used, kept = [0] * experts, np.zeros_like(gates)
    for choice in range(k):
        for token in order:
            expert = np.argsort(-gates[token], kind="stable")[choice]
            if used[expert] < room:
                used[expert] += 1
                kept[token, expert] = gates[token, expert]
    return kept


def moe(params, tokens, mask, *, k, capacity_factor, batch_priority, group_size):
    rows = np.asarray(tokens, np.float64).reshape(-1, tokens.shape[-1])
    up, down = params["Mlp"]["Dense_0"], params["Mlp"]["Dense_1"]
    outputs = np.zeros_like(rows)
    for start in range(0, len(rows), group_size):
        group = start + np.flatnonzero(mask.ravel()[start : start + group_size])
        gates = softmax(rows[group] @ params["Router"]["dense"]["kernel"])
        kept = surviving_gates(gates, k, capacity_factor, batch_priority)
        for token, expert in zip(*np.nonzero(kept), strict=True):
            hidden = gelu(rows[group[token]] @ up["kernel"][expert] + up["bias"][expert])
            output = hidden @ down["kernel"][expert] + down["bias"][expert]
            outputs[group[token]] += kept[token, expert] * output
    return outputs.reshape(tokens.shape)
