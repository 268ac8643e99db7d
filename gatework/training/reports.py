"""Reports a training run: to a progress bar, `metrics.jsonl`, `speed.jsonl` and TensorBoard."""

import contextlib
import json
import sys
import tempfile
import time

import tqdm
from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from gatework import hosts, storage
from gatework.locking import Guard
from gatework.task import Metrics
from gatework.workdir import METRICS, SPEED, TENSORBOARD

_ON_THE_BAR = (
    *("loss", "val_loss", "val_accuracy", "val_skim_rate", "val_bleu"),
    *("max_load", "examples_per_second", "utilisation"),
)
_UPLOAD_SECONDS = 30


class Reporter:
    """Writes the rows after step `start`, in place of any that an interrupted run left there.

    An object store cannot append, so for one, the files grow on this machine and are uploaded
    whole. So do those of the hosts that do not lead, but theirs are thrown away.

    Attributes:
        board: the local folder of TensorBoard's files.
    """

    def __init__(self, workdir: epath.Path, start: int, steps: int, guard: Guard) -> None:
        self._workdir, self._guard, self._open = workdir, guard, contextlib.ExitStack()
        self._folder = workdir
        if storage.is_remote(workdir) or not hosts.is_leader():
            self._folder = epath.Path(self._open.enter_context(tempfile.TemporaryDirectory()))
        self._uploaded: dict[epath.Path, int] = {}
        self._uploaded_at = time.monotonic()
        self._open.callback(self.flush)

        self._files = {}
        for name in (METRICS, SPEED):
            earlier = hosts.is_leader() and (workdir / name).exists()
            lines = (workdir / name).read_bytes().splitlines() if earlier else []
            kept = [line + b"\n" for line in lines if _is_row_up_to(line, start)]
            storage.replace_file(self._folder / name, b"".join(kept))
            self._files[name] = self._open.enter_context((self._folder / name).open("a"))

        self.board = self._folder / TENSORBOARD
        self.board.mkdir(exist_ok=True)
        # `SummaryWriter` works in a thread, whose failure on a full disk would hang the run.
        # The file's name counts seconds, so a quick resume would overwrite the last one.
        self._events = EventsWriter(str(self.board / "events"), f".{time.time_ns()}")
        self._open.callback(self._events.close)
        # TensorBoard forgets the steps from this one on.
        self._event(start + 1, session_log=SessionLog(status=SessionLog.START))

        pause = 0.5 if sys.stderr.isatty() else 10  # A log file keeps every redraw.
        options = {"mininterval": pause, "disable": not hosts.is_leader()}
        bar = tqdm.tqdm(initial=start, total=steps, unit="step", **options)
        self._bar = self._open.enter_context(bar)
        self._shown: dict[str, float] = {}

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def advance(self) -> None:
        """Counts one step on the progress bar."""
        self._bar.update()

    def write(self, step: int, metrics: Metrics, speed: Metrics) -> None:
        """Records the numbers among `metrics`, and the `speed`, as the rows of `step`."""
        numbers = {name: x for name, x in metrics.items() if isinstance(x, int | float)}
        # Times go apart, so that the metrics of equal runs are equal.
        for file, row, section in ((METRICS, numbers, ""), (SPEED, speed, "speed/")):
            print(json.dumps({"step": step, **row}), file=self._files[file], flush=True)
            for name, value in row.items():
                self._event(step, summary=scalar(section + name, value))
        self._events.flush()
        row = numbers | speed
        self._shown |= {name: row[name] for name in _ON_THE_BAR if name in row}
        self._bar.set_postfix(self._shown, refresh=False)
        if time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Brings the workdir up to date. Raises ValueError if it is no longer this run's."""
        self._guard()
        if hosts.is_leader() and storage.is_remote(self._workdir):
            for file in storage.files_under(self._folder):
                if self._uploaded.get(file) != (size := file.stat().length):
                    storage.copy_file(file, self._workdir / file.relative_to(self._folder))
                    self._uploaded[file] = size
        self._uploaded_at = time.monotonic()

    def _event(self, step: int, **contents: object) -> None:
        self._events.write_event(Event(wall_time=time.time(), step=step, **contents))


def _is_row_up_to(line: bytes, step: int) -> bool:
    try:
        return json.loads(line)["step"] <= step
    except json.JSONDecodeError:  # What a killed run was in the middle of writing.
        return False
