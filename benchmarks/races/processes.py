"""Times whole commands."""

import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from races.rows import Row

GATEWORK = (sys.executable, "-m", "gatework")

# A child's peak memory counts its parent's, so a small process stands between.
_METER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024)
sys.exit(bool(status))
"""


class Finished(NamedTuple):
    """A command that has succeeded."""

    seconds: float
    peak_bytes: float
    output: str

    @property
    def result(self) -> dict[str, Any]:
        """The JSON object that it printed last."""
        return json.loads(self.output.splitlines()[-1])


def run(words: Sequence[Any], cache: str | None = None) -> Finished:
    """Runs with the default compilation cache, whose home is `cache` or else an empty folder."""
    with tempfile.TemporaryDirectory() as empty:
        env = {**os.environ, "XDG_CACHE_HOME": cache or empty}
        del env["JAX_ENABLE_COMPILATION_CACHE"]
        command = [sys.executable, "-c", _METER, *map(str, words)]
        process = subprocess.run(command, env=env, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, words))} failed:\n{process.stderr[-2000:]}")
    output, _, figures = process.stdout.rstrip().rpartition("\n")
    return Finished(*map(float, figures.split()), output)


def raced(
    work: str,
    flops: float,
    ours: Sequence[Any],
    rivals: Mapping[str, Sequence[Any]],
    rounds: int = 1,
) -> tuple[Row, dict[str, float]]:
    """Runs ours once to fill its cache; then all take turns. Also returns the rivals' times.

    A rival that is a gatework command has its cache filled too.
    """
    with tempfile.TemporaryDirectory() as cache:
        first = run(ours, cache)
        for words in rivals.values():
            if tuple(words[: len(GATEWORK)]) == GATEWORK:
                run(words, cache)
        turns = [[run(words, cache) for words in (ours, *rivals.values())] for _ in range(rounds)]
    seconds, *others = (
        statistics.median(r.seconds for r in own) for own in zip(*turns, strict=True)
    )
    row = Row(work, seconds, first.seconds - seconds, first.peak_bytes, flops)
    return row, dict(zip(rivals, others, strict=True))


def write_lines(file: pathlib.Path, lines: Sequence[str]) -> pathlib.Path:
    """Writes `file`, and returns it."""
    file.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return file
