"""Translation around `ConvS2S`: the loss, evaluation and prediction."""

import dataclasses
import functools
import logging
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar
from xml.etree.ElementTree import Element

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from convs2s import flops, inference, objective, pictures
from convs2s.answers import Dial, answer
from convs2s.data import files
from convs2s.data.dataset import pairs_in
from convs2s.data.files import Pair
from convs2s.data.packing import Batch, PackedBatches, Tokens
from convs2s.inference import Member, Request
from convs2s.model import ConvS2S
from convs2s.text.tokenisers import Tokenisers, tidy
from gatework import hosts, pages, trained
from gatework.data import records
from gatework.data.sources import report_skipped
from gatework.mesh import batch_sharding
from gatework.task import Assets, Metrics, Params

log = logging.getLogger("gatework.convs2s")

# No token stands for more characters than this, so a longer text is refused without splitting it.
_CHARACTERS_PER_TOKEN = 100
_USUAL_COLUMNS = ["source", "text"]

Ids = tuple[list[int], list[int]]  # Of a source and its target.


@dataclasses.dataclass
class Translator:
    """The `gatework.task.Model` of translation.

    Attributes:
        assets: the workdir's, which an export takes along.
        names: those that this run has for its source, which a record's column may bear.
        encoding: of the files to translate.
        decode: the defaults of the dial.
        metric: the one that ranks checkpoints.
        batch_tokens: in a batch of the validation loss.
    """

    network: ConvS2S
    mesh: Mesh
    tokenisers: Tokenisers
    assets: Assets
    names: Sequence[str]
    encoding: str
    decode: Mapping[str, Any]
    smoothing: float
    metric: str
    bleu_tokeniser: str
    batch_tokens: int

    reads_stdin: ClassVar[bool] = True
    most_explained: ClassVar[int] = 20

    def __post_init__(self) -> None:
        self.columns = list(dict.fromkeys([*self.names, *_USUAL_COLUMNS]))
        self._default_dial = Dial(self.decode)
        self._own: Member | None = None
        self._partner = functools.lru_cache(maxsize=16)(self._load_partner)

    def init(self, key: jax.Array) -> Params:
        tokens = jnp.zeros((1, 1), jnp.int32)
        return self.network.init(key, tokens, tokens)["params"]

    def loss(
        self, params: Params, batch: Batch, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        smoothed, nll, tokens = objective.losses(self.network, params, batch, self.smoothing, key)
        return smoothed / tokens, {"nll": nll / tokens, "tokens": tokens}

    def evaluate(self, params: Params, batches: Iterable[np.ndarray]) -> Metrics:
        import sacrebleu  # Prediction does without.

        pairs = [pair for batch in batches for pair in pairs_in(hosts.to_host(batch))]
        fitting = self._fitting(pairs)
        loss = self._mean_loss(params, Tokens(fitting.values()))
        if not math.isfinite(loss):
            return {"loss": loss}
        inputs = [pair.source if index in fitting else "" for index, pair in enumerate(pairs)]
        share = math.ceil(len(inputs) / jax.process_count())
        first = share * jax.process_index()
        own = self._translate(params, inputs[first : first + share], self._default_dial, first + 1)
        answers = [each for part in hosts.gather(list(own)) for each in part]
        lowercase = self.tokenisers.scheme.lowercase
        texts = [each["text"] for each in answers]
        references = [pair.target.lower() if lowercase else pair.target for pair in pairs]
        bleu = sacrebleu.BLEU(lowercase=lowercase, force=True, tokenize=self.bleu_tokeniser)
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "bleu": bleu.corpus_score(texts, [references]).score,
            "signature": str(bleu.get_signature()),
            "em": 100 * sum(map(operator.eq, texts, references)) / len(pairs),
            "examples": len(pairs),
            "flops": self._flops(params, fitting, texts) / len(pairs),
            "truncated": sum(each["truncated"] for each in answers),
            "too_long": len(pairs) - len(fitting),
        }

    def _fitting(self, pairs: Sequence[Pair]) -> dict[int, Ids]:
        """By index, the tokens of each pair that fits the position tables."""
        shape, (source, target, _) = self.network.architecture, self.tokenisers
        encoded = ((source.encode(pair.source), target.encode(pair.target)) for pair in pairs)
        fitting = {
            index: ids
            for index, ids in enumerate(encoded)
            if len(ids[0]) - 1 <= shape.longest_source and len(ids[1]) - 1 <= shape.longest_target
        }
        if not fitting:
            raise ValueError("Every pair of the split is longer than the model's position tables.")
        too_long = [pair.place for index, pair in enumerate(pairs) if index not in fitting]
        report_skipped(
            "pair(s) too long for the model, which score as empty translations", too_long
        )
        return fitting

    def _flops(self, params: Params, fitting: Mapping[int, Ids], answers: Sequence[str]) -> float:
        encode, beam = self.tokenisers.target.encode, self._default_dial.search.beam
        lengths = [(len(s), len(encode(answers[i]))) for i, (s, _) in fitting.items() if len(s) > 1]
        read, written = np.array(lengths, int).reshape(-1, 2).T
        return flops.count(self.network.architecture, params, read, written, beam)

    def _mean_loss(self, params: Params, tokens: Tokens) -> float:
        """Per target token."""
        packed = PackedBatches(tokens, self.batch_tokens, 0, self.mesh.size)
        total = np.zeros(2)
        for index in range(packed.per_epoch):
            batch = jax.device_put(packed.batch(index), batch_sharding(self.mesh))
            sums = _sums(self.network, params, batch)
            total += float(sums.nll), float(sums.tokens)
        return float(total[0] / total[1])

    def score(self, metrics: Metrics) -> float:
        # The loss breaks ties, as between the zeros that BLEU gives to short outputs.
        return (0 if self.metric == "loss" else metrics[self.metric]) - 1e-4 * metrics["loss"]

    def read_inputs(self, paths: Sequence[str]) -> Iterator[records.Record]:
        return files.read_inputs(paths, self.columns, self.encoding)

    def predict(self, params: Params, inputs: Iterable[Any], **dial: Any) -> Iterator[Metrics]:
        settings = Dial({**self.decode, **dial})
        for number, each in enumerate(self._translate(params, inputs, settings), 1):
            if each["truncated"]:
                log.warning("The translation of input %d is truncated at max_length.", number)
            yield each

    def explain(self, params: Params, inputs: Sequence[Any], **dial: Any) -> Iterator[Element]:
        yield pages.tag("p", "Each row is a token of the translation, and shows where it looked.")
        answers = self.predict(params, inputs, **dial | {"alignments": True})
        for number, (item, each) in enumerate(zip(inputs, answers, strict=True), 1):
            text = self._text(item, number)
            yield pictures.translated(self.network, params, self.tokenisers, text, each)

    def _translate(
        self, params: Params, inputs: Iterable[Any], dial: Dial, first: int = 1
    ) -> Iterator[Metrics]:
        if self._own is None or not _same_arrays(self._own.params, params):
            self._own = Member(self.network, jax.tree.map(lambda array: array, params))
        members = [self._own, *map(self._partner, dial.ensemble)]
        longest = min(member.model.architecture.longest_source for member in members)
        requests = (self._request(item, n, longest, dial) for n, item in enumerate(inputs, first))
        devices = self.mesh.local_devices
        results = inference.translate(members, requests, dial.search, dial.values["seed"], devices)
        for request, found in results:
            pieces, prefix = request.context
            yield answer(found, pieces, prefix, self.tokenisers.target, dial)

    def _request(self, item: Any, number: int, longest: int, dial: Dial) -> Request:
        source, target, _ = self.tokenisers
        text, start = tidy(self._text(item, number)), dial.values["prefix"]
        if column := dial.values["prefix_column"]:
            if not isinstance(item, Mapping) or records.find_column(item, column) is None:
                raise ValueError(f"prefix_column is {column!r}, which input {number} lacks.")
            start = records.cell(item, column)
        is_huge = len(text) > _CHARACTERS_PER_TOKEN * longest
        pieces = [] if is_huge else source.split(text)
        if is_huge or len(pieces) > longest:
            size = f"{len(text)} characters" if is_huge else f"{len(pieces)} tokens"
            raise ValueError(
                f"Input {number} ({text[:30]!r}...) is too long, at {size}. The model's position "
                f"table holds {longest + 1} tokens: {longest} and an end mark. Split the text "
                "into sentences."
            )
        prefix = target.split(tidy(start)) if start else []
        tokens = source.number(pieces) if pieces else []
        return Request(tokens, target.number(prefix)[:-1], number, (pieces, prefix))

    def _text(self, item: Any, number: int) -> str:
        if isinstance(item, str):
            return item
        if not isinstance(item, Mapping):
            raise ValueError(f"Cannot translate {item!r:.60}; give a text, or a record as a dict.")
        found = [name for name in self.columns if records.find_column(item, name) is not None]
        # Beside a "text", a "source" may well say where that came from.
        if found == _USUAL_COLUMNS and found[0] not in self.names:
            raise ValueError(
                f"Input {number} has both 'source' and 'text'; name the column to translate with "
                "--config.data.source=NAME."
            )
        if found:
            return records.cell(item, found[0])
        raise ValueError(
            f"Input {number} has no column {self.columns[0]!r}; its columns are: {list(item)}."
        )

    def _load_partner(self, workdir: str) -> Member:
        *_, other, params, _ = trained.restore(workdir, "best", None, None)
        ours = [side.symbols for side in self.tokenisers[:2]]
        if not isinstance(other, Translator) or ours != [s.symbols for s in other.tokenisers[:2]]:
            raise ValueError(
                f"{workdir} has other dictionaries than this model, so it cannot join the "
                "ensemble; train both on the same data."
            )
        return Member(other.network, params)


@functools.partial(jax.jit, static_argnames="network")
def _sums(network: ConvS2S, params: Params, batch: Batch) -> Any:
    return objective.losses(network, params, batch, 0, None)


def _same_arrays(one: Params, other: Params) -> bool:
    return list(map(id, jax.tree.leaves(one))) == list(map(id, jax.tree.leaves(other)))
