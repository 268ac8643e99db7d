"""Skim-RNN in NumPy, a token at a time, straight from the paper's equations."""

import numpy as np


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def cell(params, x, state):
    """An LSTM or GRU cell that reads all of h and writes as many entries as it has columns."""

    def dense(name, vector):
        return vector @ np.float64(params[name]["kernel"]) + np.float64(params[name].get("bias", 0))

    h = state[-1]
    if "ii" in params:
        i, f, g, o = (dense(f"i{gate}", x) + dense(f"h{gate}", h) for gate in "ifgo")
        c = sigmoid(f) * state[0][: len(f)] + sigmoid(i) * np.tanh(g)
        written = [c, sigmoid(o) * np.tanh(c)]
    else:
        r, z = (sigmoid(dense(f"i{gate}", x) + dense(f"h{gate}", h)) for gate in "rz")
        n = np.tanh(dense("in", x) + r * dense("hn", h))
        written = [(1 - z) * n + z * h[: len(z)]]
    return [np.append(new, old[len(new) :]) for new, old in zip(written, state, strict=True)]


def run(params, inputs, state, threshold=0.5, mix_at=None):
    """One sequence. Returns its last state, outputs, choices and the gate's probabilities.

    With `mix_at`, the states are mixed at that temperature, without noise.
    """
    outputs, choices, probabilities = [], [], []
    for x in np.float64(inputs):
        logits = np.append(x, state[-1]) @ params["gate"]["kernel"] + params["gate"]["bias"]
        p = np.exp(logits) / np.exp(logits).sum()
        names = ["big", *(f"small_{i}" for i in range(len(p) - 1))]
        options = [cell(params[name], x, state) if name in params else state for name in names]
        best_small = 1 + p[1:].argmax()
        choice = best_small if p[best_small] / (p[best_small] + p[0]) > threshold else 0
        state = options[choice]
        if mix_at:
            shares = p ** (1 / mix_at) / (p ** (1 / mix_at)).sum()
            state = np.tensordot(shares, options, 1)
        outputs.append(state[-1])
        choices.append(choice)
        probabilities.append(p)
    return state, outputs, choices, probabilities
