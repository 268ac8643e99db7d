"""Picks the parameters that `train.frozen` holds still."""

import fnmatch

from gatework.config import suggest
from gatework.task import Params
from gatework.trees import by_name


def frozen_names(params: Params, patterns: str) -> set[str]:
    """The parameters with a run of path components that matches one of the shell-style `patterns`.

    >>> params = {"block_1": {"bias": 0, "kernel": 0}, "block_10": {"bias": 0}, "head": {"bias": 0}}
    >>> sorted(frozen_names(params, "block_[0-5], head/bias"))
    ['block_1/bias', 'block_1/kernel', 'head/bias']
    """
    names, frozen = by_name(params).keys(), set()
    for pattern in patterns.replace(",", " ").split():
        found = {name for name in names if fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*")}
        if not found:
            parts = sorted({part for name in names for part in name.split("/")})
            raise ValueError(
                f"train.frozen has {pattern!r}, which matches no parameter."
                f"{suggest(pattern, parts) or ' Their names are like ' + min(names, key=len) + '.'}"
            )
        frozen |= found
    if frozen == names:
        raise ValueError(f"train.frozen is {patterns!r}, which leaves no parameter to train.")
    return frozen
