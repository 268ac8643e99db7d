"""The whole search as one compiled loop.

A fixed number of slots each work on one sentence, at a position of its own. A slot that finishes
takes the next sentence at once, so the matmuls stay full and one shape serves any input.

Axes: N sentences, S source positions, B slots, K beams, L tokens of a hypothesis.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from convs2s import hardware
from convs2s.decoding import candidates
from convs2s.decoding.candidates import Candidates, largest, pick
from convs2s.decoding.options import SearchOptions
from convs2s.decoding.sources import Sources, encode_all
from convs2s.layers import fold_weight_norm
from convs2s.model import ConvS2S, Frames, blank_frames, check_fits
from convs2s.symbols import EOS, PAD

Variables = Mapping[str, Any]

_SLOTS_TO_NARROW = 16  # With fewer, a second copy of the decoder would not repay its compilation.


class Hypotheses(NamedTuple):
    """The best of each sentence, best first. One that was not found scores -inf.

    Attributes:
        tokens: `[N, nbest, L]` up to an EOS, and then PAD.
        scores: `[N, nbest]` in natural logs.
        truncated: `[N, nbest]` whether the length cap forced the EOS.
        token_scores: `[N, nbest, L]` log-probabilities, with `details`.
        alignment: `[N, nbest, L]` with `details`: for each token, the source token that got the
            most attention, counted without pads and never the EOS.
    """

    tokens: jax.Array
    scores: jax.Array
    truncated: jax.Array
    token_scores: jax.Array | None = None
    alignment: jax.Array | None = None


def search(
    model: ConvS2S | Sequence[ConvS2S],
    variables: Variables | Sequence[Variables],
    source: jax.Array,
    options: SearchOptions | None = None,
    *,
    prefix: jax.Array | None = None,
    key: jax.Array | None = None,
    slots: int | None = None,
) -> Hypotheses:
    """Translates. A sentence's result does not depend on the others, up to float rounding.

    Args:
        model: or several with the same vocabularies, whose probabilities are averaged.
        variables: of each model. Fold their weight norm beforehand to save that work in each call.
        source: `[N, S]` tokens and then EOS, with PAD on either side. A row of PAD costs nothing.
        options: by default, a beam of 5.
        prefix: `[N, P]` tokens that each result must start with, and then PAD.
        key: for sampling: one random key, or `[N]`.
        slots: sentences decoded at a time; by default, enough for the hardware.
    """
    options = options or SearchOptions()
    models = (model,) if isinstance(model, ConvS2S) else tuple(model)
    trees = [variables] if isinstance(variables, Mapping) else list(variables)
    chex.assert_rank(source, 2)
    if len({(each.source_vocabulary, each.target_vocabulary) for each in models}) != 1:
        raise ValueError("The models of an ensemble must have the same vocabularies.")
    if options.sample and key is None:
        raise ValueError("Sampling needs a random key; pass key=.")
    for each in models:
        check_fits(source, each.architecture.longest_source, "source")
    return _search(models, options, slots, trees, source, prefix, key)


class _Slots(NamedTuple):
    sentence: jax.Array  # [B]; N or more when idle
    position: jax.Array  # [B] tokens so far
    finished: jax.Array  # [B] hypotheses so far
    totals: jax.Array  # [B, K] log-probabilities
    paths: dict[str, jax.Array]  # [B, K, 1 + L], from the first EOS; stale beyond `position`
    frames: list[Frames]  # For each model.


class _Progress(NamedTuple):
    slots: _Slots
    taken: jax.Array  # Sentences that have had a slot.
    scores: jax.Array  # [N * K]
    paths: dict[str, jax.Array]  # [N * K, 1 + L]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _search(
    models: tuple[ConvS2S, ...],
    options: SearchOptions,
    slots: int | None,
    variables: list[Variables],
    source: jax.Array,
    prefix: jax.Array | None,
    key: jax.Array | None,
) -> Hypotheses:
    rows, tile = hardware.search_sizes(models[0].target or hardware.local_target())
    members: list[Any] = [
        functools.partial(model.apply, fold_weight_norm(tree, model.target))
        for model, tree in zip(models, variables, strict=True)
    ]
    encoders = [functools.partial(member, method="encode") for member in members]
    sources = encode_all(encoders, [m.architecture.features for m in models], source, tile)
    longest = min(model.architecture.longest_target for model in models)
    with jax.ensure_compile_time_eval():
        length = int(options.caps(source.shape[1], longest)) + 1
    beams = options.beam
    if not options.sample:
        beams = min(beams, models[0].target_vocabulary - 1)
    if key is not None and key.shape != source.shape[:1]:
        key = jax.random.split(key, len(source))
    caps = options.caps(sources.lengths, longest)
    job = _Job(models, members, options, sources, caps, prefix, key, beams, length)

    # Slots stand idle once no sentence waits, so a few sentences are better off with fewer.
    rows = min(rows, max(len(source) * beams // 3, rows // 4))
    slots = min(slots or max(rows // beams, 1), len(source))
    # The last sentences go on in an eighth of the slots. That second loop costs a compilation, so
    # it is left out unless one sentence that runs to its cap could double the usual work.
    tail = slots // 8 if length * slots > source.size / 4 else 0
    progress = lax.while_loop(lambda p: job.unfinished(p) > tail, job.step, job.start(slots))
    if tail:
        _, busy = largest(-progress.slots.sentence, tail)
        progress = progress._replace(slots=jax.tree.map(lambda x: x[busy], progress.slots))
        progress = lax.while_loop(lambda p: job.unfinished(p) > 0, job.step, progress)
    return job.results(progress)


@dataclasses.dataclass
class _Job:
    """What stays the same through a search."""

    models: Sequence[ConvS2S]
    members: Sequence[Any]  # The `apply` of each model, with its variables.
    options: SearchOptions
    sources: Sources
    caps: jax.Array  # [N]
    prefix: jax.Array | None
    keys: jax.Array | None
    beams: int
    length: int

    def __post_init__(self) -> None:
        # The longest go first, which leaves short ones for the end. An index of N means none.
        self.count = len(self.caps)
        lengths, order = largest(self.sources.lengths.astype(jnp.float32), self.count)
        self.queue = jnp.append(jnp.where(lengths > 0, order, self.count), self.count)
        self.real = (lengths > 0).sum()

    def start(self, slots: int) -> _Progress:
        def paths(*shape: int) -> dict[str, jax.Array]:
            tokens = jnp.full((*shape, 1 + self.length), EOS, jnp.int32)
            details = {"token_scores": tokens.astype(jnp.float32), "alignment": tokens}
            return {"tokens": tokens, **(details if self.options.details else {})}

        zeros, found = jnp.zeros(slots, jnp.int32), self.count * self.beams
        frames = [blank_frames(model.architecture, slots, self.beams) for model in self.models]
        totals = jnp.repeat(self._first_totals(), slots, 0)
        first = _Slots(self.queue[:slots], zeros, zeros, totals, paths(slots, self.beams), frames)
        return _Progress(first, jnp.int32(slots), jnp.full(found, -jnp.inf, "f4"), paths(found))

    def unfinished(self, progress: _Progress) -> jax.Array:
        waiting = jnp.maximum(self.real - progress.taken, 0)
        return waiting + (progress.slots.sentence < self.count).sum()

    def step(self, progress: _Progress) -> _Progress:
        """Adds a token to each hypothesis, records those that end, and refills finished slots."""
        slots, beams = progress.slots, self.beams
        found, news, frames = self._propose(slots)
        at = jnp.arange(1 + self.length)[None, None] == slots.position[:, None, None] + 1

        def extended(index: jax.Array) -> dict[str, jax.Array]:
            parents = pick(found.parents, index)
            return {
                name: jnp.where(at, pick(news[name], index)[..., None], pick(path, parents))
                for name, path in slots.paths.items()
            }

        # As in fairseq, an EOS counts only among the first K, and only until there are K.
        first = lax.broadcasted_iota(jnp.int32, slots.totals.shape, 1)
        ends = ((found.tokens == EOS) & (found.totals > -jnp.inf))[:, :beams]
        rank = slots.finished[:, None] + jnp.cumsum(ends, 1) - 1
        row = slots.sentence[:, None] * beams + rank
        row = jnp.where(ends & (rank < beams), row, len(progress.scores))
        divisor = (slots.position[:, None] + jnp.float32(1)) ** self.options.length_penalty
        scores, paths = jax.tree.map(
            lambda kept, new: kept.at[row].set(new, mode="drop"),
            (progress.scores, progress.paths),
            (found.totals[:, :beams] / divisor, extended(first)),
        )

        totals, live = largest(jnp.where(found.tokens == EOS, -jnp.inf, found.totals), beams)
        finished = slots.finished + ends.sum(1, jnp.int32)
        done = (finished >= beams) | ~(totals[:, 0] > -jnp.inf)
        place = progress.taken + jnp.cumsum(done) - 1
        parents = pick(found.parents, live)
        slots = _Slots(
            jnp.where(done, self.queue[jnp.minimum(place, self.count)], slots.sentence),
            jnp.where(done, 0, slots.position + 1),
            jnp.where(done, 0, finished),
            jnp.where(done[:, None], self._first_totals(), totals),
            extended(live),
            jax.tree.map(lambda x: jnp.where(done[:, None, None], 0, pick(x, parents)), frames),
        )
        return _Progress(slots, progress.taken + done.sum(dtype=jnp.int32), scores, paths)

    def _propose(self, slots: _Slots) -> tuple[Candidates, dict[str, jax.Array], list[Frames]]:
        """The candidates; what each adds to its path; and the frames, by old beam."""
        options, position, history = self.options, slots.position, slots.paths["tokens"]
        sentence = jnp.minimum(slots.sentence, self.count - 1)
        previous = jnp.take_along_axis(history, position[:, None, None], -1, mode="clip")[..., 0]
        decode = functools.partial(self._decode, sentence, previous, position, slots.frames)
        width = self.sources.width
        if len(sentence) < _SLOTS_TO_NARROW or width < 2:
            logits, attended, frames = decode(width)
        else:  # The longest sentences go first, so most steps can attend to half the width.
            is_wide = self.sources.lengths[sentence].max() > width // 2
            logits, attended, frames = lax.cond(
                is_wide, lambda: decode(width), lambda: decode(width // 2)
            )
        logits, norms = candidates.combine(logits, options.temperature)

        forced = jnp.full_like(position, PAD)
        if self.prefix is not None and self.prefix.size:
            forced = self.prefix.at[sentence, position].get(mode="fill", fill_value=PAD)
        forced = jnp.where(position >= self.caps[sentence], EOS, forced)
        logits = candidates.restrict(logits, history, position, forced, options)
        if options.sample:
            assert self.keys is not None
            keys = jax.vmap(jax.random.fold_in)(self.keys[sentence], position)
            found = candidates.draw(logits, norms, slots.totals, keys, options)
        else:
            found = candidates.best(logits, slots.totals - norms, 2 * self.beams)

        news = {"tokens": found.tokens}
        if attended is not None:
            news["alignment"] = pick(attended, found.parents)
            news["token_scores"] = found.totals - pick(slots.totals, found.parents)
        return found, news, frames

    def _decode(
        self,
        sentence: jax.Array,
        previous: jax.Array,
        position: jax.Array,
        frames: list[Frames],
        width: int,
    ) -> tuple[Any, jax.Array | None, list[Frames]]:
        """Each model's logits; with `details`, the source token `[B, K]` most attended; frames."""
        inputs = zip(self.members, self.sources.of(sentence, width), frames, strict=True)
        outputs = [member(previous, position, *rest, method="step") for member, *rest in inputs]
        attended = None
        if self.options.details:
            attention = sum(decoded.attention for decoded, _ in outputs)
            is_word = jnp.arange(width)[None] < self.sources.lengths[sentence, None] - 1
            attended = jnp.where(is_word[:, None], attention, -1).argmax(-1).astype(jnp.int32)
        return [decoded.logits for decoded, _ in outputs], attended, [later for _, later in outputs]

    def _first_totals(self) -> jax.Array:
        """`[1, K]`. The beams start alike, so only one may propose; samples all do."""
        others = 0.0 if self.options.sample else -jnp.inf
        return jnp.full((1, self.beams), others, jnp.float32).at[0, 0].set(0)

    def results(self, progress: _Progress) -> Hypotheses:
        shape = self.count, self.beams
        nbest = min(self.options.nbest, self.beams)
        scores, ranked = largest(progress.scores.reshape(shape), nbest)
        paths = {n: pick(p.reshape(*shape, -1), ranked)[..., 1:] for n, p in progress.paths.items()}
        index, tokens = jnp.arange(self.length)[None, None], paths.pop("tokens")
        end = jnp.where(tokens == EOS, index, self.length).min(-1)
        inside = (index <= end[..., None]) & (scores > -jnp.inf)[..., None]
        details = {name: jnp.where(inside, path, 0) for name, path in paths.items()}
        truncated = end == self.caps[:, None]
        return Hypotheses(jnp.where(inside, tokens, PAD), scores, truncated, **details)
