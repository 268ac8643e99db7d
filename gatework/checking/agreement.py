"""Decides whether two ways of computing a model agree, as far as their dtypes allow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gatework.checking.steps import Outcome
from gatework.task import Metrics

# Relative errors, without and with 16-bit matmuls. Rounding may also change a discrete choice,
# such as a token's expert. `docs/hardware.md` gives the errors that were measured.
_GRADIENT_LIMITS = {False: 0.02, True: 0.3}
_OUTPUT_LIMITS = {False: 0.001, True: 0.05}
_SHARE_OF_ANSWERS = 0.75


def of_steps(got: Outcome, wanted: Outcome) -> Metrics:
    """Compares the loss, and finds the parameter whose gradient differs most."""
    is_rounded = got.is_rounded or wanted.is_rounded
    norms = {name: float(np.linalg.norm(array.ravel())) for name, array in wanted.arrays.items()}
    # A gradient that should be near zero is all rounding, so it is measured against a usual one.
    floor = float(np.median(list(norms.values())))
    errors = {
        name: float(np.linalg.norm((got.arrays[name] - array).ravel())) / max(norms[name], floor)
        for name, array in wanted.arrays.items()
    }
    loss_error = errors.pop("loss")
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=math.inf))
    return {
        "ok": loss_error <= _OUTPUT_LIMITS[is_rounded]
        and errors[worst] <= _GRADIENT_LIMITS[is_rounded],
        "loss_error": _for_json(loss_error),
        "gradient_error": _for_json(errors[worst]),
        "worst": worst,
    }


def of_inference(
    losses: tuple[float, float],
    answers: tuple[Sequence[Metrics], Sequence[Metrics]],
    is_rounded: bool,
) -> Metrics:
    """Compares two validation losses, and two models' answers to the same inputs."""
    limit = _OUTPUT_LIMITS[is_rounded]
    alike = [
        all(_is_close(got[name], wanted[name], limit) for name in wanted)
        for got, wanted in zip(*answers, strict=True)
    ]
    share = sum(alike) / len(alike)
    return {
        "ok": _is_close(*losses, limit) and share >= _SHARE_OF_ANSWERS,
        "loss_error": _for_json(abs(losses[0] - losses[1]) / max(losses[1], 1)),
        "same_answers": share,
    }


def _is_close(got: Any, wanted: Any, limit: float) -> bool:
    if isinstance(wanted, float):
        return math.isclose(got, wanted, rel_tol=limit, abs_tol=limit)
    return got == wanted


def _for_json(error: float) -> float | None:
    return float(f"{error:.2g}") if math.isfinite(error) else None
