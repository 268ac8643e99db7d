"""What the training loop, evaluation and prediction need from a model family.

A task is any object or module with the members of `Task`. It is found by name among the entry
points of the group "gatework.tasks", or passed as `task=` to `train`, `evaluate` and `load`.
"""

import importlib.metadata
import pathlib
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable
from xml.etree.ElementTree import Element

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from gatework import config as configs
from gatework import plugins
from gatework.targets import Target

Params = Any  # Nested dicts of arrays.
Batch = Any  # A tree of arrays whose leading axis is split over all devices.
Metrics = dict[str, Any]
Assets = Mapping[str, bytes]
Labelled = Sequence[tuple[Any, int]]  # Raw inputs, each with the index of its class.


class DataRecord(NamedTuple):
    """What a workdir remembers of its data.

    Attributes:
        assets: files, by name, that the model needs in place of the data: classes, a vocabulary.
        fingerprint: differs whenever the examples do.
        data_index: what the task found out by reading all the data, so that it need not do so
            again. It is only a shortcut: it may be absent or damaged, and is never compared.
    """

    assets: Assets
    fingerprint: str
    data_index: bytes = b""


class Data(Protocol):
    """Batches of NumPy arrays. Several threads ask for them at once."""

    @property
    def record(self) -> DataRecord:
        """What the workdir keeps."""

    @property
    def splits(self) -> Collection[str]:
        """Those of "train", "val" and "test" that exist."""

    def train_batch(self, index: int) -> Batch:
        """A function of the seed and `index` alone, so that resuming needs no iterator state."""

    def eval_batches(self, split: str, devices: int) -> Sequence[Batch]:
        """Every example of `split` once, with rows padded to a multiple of `devices`."""


class Share(NamedTuple):
    """The part of a batch that one host loads: its devices' `places` among all `devices`."""

    places: tuple[int, ...]
    devices: int

    def rows(self, count: int) -> np.ndarray:
        """Its rows, of `count` in all."""
        return np.arange(count).reshape(self.devices, -1)[list(self.places)].ravel()


@runtime_checkable
class Shareable(Protocol):
    """`Data` whose rows are costly to load. Of other data, a host makes whole batches."""

    def shared_out(self, share: Share) -> Data:
        """Data whose batches hold only that share. It may be pickled for worker processes."""

    def batch_shapes(self) -> Batch:
        """The shapes and dtypes of a whole training batch."""


@runtime_checkable
class Pretrained(Protocol):
    """`Data` that also brings the first values of some parameters, such as word vectors."""

    def initial_params(self) -> Mapping[str, np.ndarray]:
        """By names such as "embed/embedding". They take precedence over `init.from_workdir`."""


@runtime_checkable
class Listable(Protocol):
    """`Data` that can give its examples as a user would, to be timed or explained."""

    def inputs(self, split: str) -> Sequence[Any]:
        """Raw inputs for `Model.predict`."""


class Model(Protocol):
    """A network with its loss, its metrics, and the handling of raw inputs."""

    def init(self, key: jax.Array) -> Params:
        """Fresh parameters. Runs under `jit`."""

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """The training loss, and scalars to log. Runs under `jit`; `step` counts from 0."""

    def evaluate(self, params: Params, batches: Iterable[Batch]) -> Metrics:
        """JSON-serialisable metrics over all `batches`, "loss" among them.

        With several hosts, each calls this, and must come to the same result; see `hosts.to_host`.
        """

    def score(self, metrics: Metrics) -> float:
        """Ranks evaluations: the checkpoint with the highest score is the best."""

    def read_inputs(self, files: Sequence[str]) -> Iterable[Any]:
        """The inputs for `predict` that the files on a command line stand for."""

    def predict(self, params: Params, inputs: Iterable[Any], **dial: Any) -> Iterator[Metrics]:
        """One JSON-serialisable answer for each raw input, in order."""


@runtime_checkable
class Sharded(Protocol):
    """A `Model` that splits parameters over devices. Another has all of them on each."""

    def partition_specs(self, params: Params) -> Any:
        """A `PartitionSpec` over the mesh axes "data" and "expert" for each parameter's shape."""


@runtime_checkable
class Divisible(Protocol):
    """A `Model` whose loss and metrics are means over rows, so that gradients can accumulate."""

    def check_parts(self, rows: int, parts: int) -> None:
        """Raises ValueError unless a batch of `rows` can be taken in this many equal `parts`."""


@runtime_checkable
class Adaptable(Protocol):
    """A `Model` that can use more of another run's parameters than match by name and shape."""

    def adapt(self, params: Params, assets: Assets) -> Params:
        """Fits the `params` of a run with these `assets` to this model. Runs under `jit`."""


@runtime_checkable
class Counted(Protocol):
    """A `Model` that counts its own FLOPs. For another, the traced step's matmuls are counted."""

    def training_flops(self, batch: Batch) -> float:
        """Of the forward and backward pass on a batch of these shapes, without recomputation."""


class Encoded(NamedTuple):
    """A classifier's `logits [N, classes]`, and the `features [N, D]` that its head sees."""

    logits: np.ndarray
    features: np.ndarray


@runtime_checkable
class Encoder(Protocol):
    """A `Model` that gives a vector for each input."""

    def encode(self, params: Params, inputs: Iterable[Any], **dial: Any) -> Encoded:
        """A row for each raw input, in order."""


@runtime_checkable
class Explainable(Protocol):
    """A `Model` that can show where its compute goes."""

    @property
    def reads_stdin(self) -> bool:
        """Whether `read_inputs` does, when it is given no files."""

    @property
    def most_explained(self) -> int:
        """The inputs that one page has room for."""

    def explain(self, params: Params, inputs: Sequence[Any], **dial: Any) -> Iterable[Element]:
        """The contents of the page, made with `gatework.pages`."""


class Task(Protocol):
    """Turns a config into data and a model. No ConfigDict goes further than this."""

    @property
    def rules(self) -> Mapping[str, configs.Rule]:
        """The task's own config fields, by dotted key, and what each may hold."""

    def open_data(self, config: ConfigDict, trained_on: DataRecord | None) -> Data:
        """Reads and checks the data: for training, or to evaluate a model `trained_on` some."""

    def build_model(self, config: ConfigDict, assets: Assets, mesh: Mesh) -> Model:
        """The model, without reading any data. `targets.of_mesh` describes its devices."""


@runtime_checkable
class Resumable(Protocol):
    """A `Task` whose assets are slow to make, or might come out otherwise a second time."""

    def reopen_data(self, config: ConfigDict, saved: DataRecord) -> Data:
        """The data for a run that resumes, with the assets that it `saved`."""


@runtime_checkable
class Extended(Protocol):
    """A `Task` whose config has gained fields since workdirs were first written for it."""

    @property
    def later_fields(self) -> Mapping[str, Any]:
        """By dotted key, the value that each has in a run from before it existed."""


@runtime_checkable
class Inheriting(Protocol):
    """A `Task` whose config may leave fields open, for `init.from_workdir` to decide."""

    def inherit(self, config: ConfigDict, earlier: ConfigDict) -> None:
        """Fills in `config` from the source run's config; on resuming, from the run's own."""


@runtime_checkable
class Probeable(Protocol):
    """A `Task` whose model is an `Encoder`, and whose data suits few-shot evaluation."""

    def labelled_examples(self, config: ConfigDict) -> tuple[Mapping[str, Labelled], Sequence[str]]:
        """The splits of `data.path`, and the data's own classes."""


@runtime_checkable
class Plannable(Protocol):
    """A `Task` whose training step can be traced without data, for devices that are not here."""

    def guess_assets(self, config: ConfigDict) -> Assets:
        """Assets with as many classes or words as the config leads one to expect."""

    def batch_shapes(self, config: ConfigDict, devices: int) -> Batch:
        """The shapes and dtypes of the largest training batch."""


class Trial(NamedTuple):
    """What `gatework check` tries of a task. Each mapping holds config fields by dotted key.

    Attributes:
        config: the name of the config that the fields change.
        small: a model that learns the made-up data within 40 steps.
        inputs: raw ones, for that model to answer.
        reference: computes it in float32, and by other kernels than the default's if it has any.
        timed: a model that is large enough to keep the devices busy.
        choices: the values to time in place of each default.
    """

    config: str
    small: Mapping[str, Any]
    inputs: Sequence[Any]
    reference: Mapping[str, Any]
    timed: Mapping[str, Any]
    choices: Mapping[str, Sequence[Any]]


@runtime_checkable
class Checkable(Plannable, Protocol):
    """A `Task` that can make up its own data, to try a machine."""

    def trial(self, folder: pathlib.Path, devices: int, target: Target) -> Trial:
        """Writes the data into `folder`, the same on every host, and sizes the models."""


class Setting(NamedTuple):
    """A position of the dial.

    Attributes:
        dial: what to call it. Its first value labels its point in the plot.
        fields: the config values that give it, by dotted key.
        curve: the line in the plot that it belongs to.
    """

    dial: Mapping[str, Any]
    fields: Mapping[str, Any]
    curve: str


class Sweep(NamedTuple):
    """`settings`, the costliest first; and the `metric` of quality, out of `full_marks`."""

    settings: Sequence[Setting]
    metric: str
    full_marks: float


@runtime_checkable
class Dialled(Protocol):
    """A `Task` whose model trades quality for time. Its metrics include "flops" for one input."""

    def sweep(self, config: ConfigDict, values: Sequence[float]) -> Sweep:
        """The settings worth trying, with `values` for the main dial if there are any."""


class Program(NamedTuple):
    """Inference as a pure function, for export.

    Attributes:
        function: of the parameters and a dict of arrays, to a dict of arrays; all have a row for
            each input. It runs on one device.
        inputs: the shape and dtype of one row of each. None in a shape stands for any length.
        rows: a good number of them for one call.
        recipe: all that turns raw inputs into arrays, and outputs into answers, as JSON.
        runner: a module whose `predict(artifact, files)` does so; see `gatework.standalone`.
        files: by name, what the recipe cannot hold.
        padding: fills the inputs, past a row's length and in unused rows.
        prepare: what is done once to the parameters.
    """

    function: Callable[[Params, dict[str, jax.Array]], dict[str, jax.Array]]
    inputs: Mapping[str, tuple[tuple[int | None, ...], Any]]
    rows: int
    recipe: Mapping[str, Any]
    runner: str = ""
    files: Assets = types.MappingProxyType({})
    padding: int = 0
    prepare: Callable[[Params], Params] = lambda params: params


@runtime_checkable
class Exportable(Protocol):
    """A `Task` whose model can run without this package."""

    def export_fields(self, config: ConfigDict, on_cpu: bool) -> Mapping[str, Any]:
        """By dotted key, the config values for the artifact's CPU path, or for its other ones."""

    def program(self, model: Any, length: int | None) -> Program:
        """Of a model built with those, for inputs of up to `length` tokens if that is fixed."""


def installed() -> importlib.metadata.EntryPoints:
    """The entry points of all tasks."""
    return plugins.registered("gatework.tasks")


def find(config: ConfigDict) -> Task:
    """The installed task that `config` names."""
    name, known = config.get("task"), installed()
    if name not in known.names:
        raise ValueError(
            f"task is {name!r}, which is not installed; use one of {sorted(known.names)}, "
            "or pass your own as `task=` from Python."
        )
    return known[name].load()


def resolve(config: ConfigDict, task: Task | None) -> Task:
    """`task`, or else the installed one that `config` names; with `config` checked against it."""
    task = task or find(config)
    configs.check(config, task.rules)
    return task
