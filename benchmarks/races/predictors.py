"""`gatework.load(...).predict`, from raw inputs to answers."""

import argparse
import functools
import mmap
import operator
import pathlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from timing import race

import gatework
import vmoe_jax
from races import fairseq_client, inputs, official, official_peer
from races.modules import use_8_devices
from races.rows import LEVEL, Row, skim_target
from skim.qa.files import read_inputs

Call = Callable[[], Any]

_CALL_SIZES = np.geomspace(1, 200, 12).astype(int).tolist()
_MIXED = f"{len(_CALL_SIZES)} calls of 1 to {_CALL_SIZES[-1]}"
_FAIRSEQ_BATCHES = (64, 128, 256)


def raced(
    work: str, ours: Call, rivals: Mapping[str, Call], targets: Mapping[str, float], rounds: int = 3
) -> tuple[Row, Any]:
    """A row without FLOPs, and our answers. With one round, the rivals must be warm already.

    The first call gives the memory, and the time to compile whatever is new in this process.
    """
    done, resident = threading.Event(), [0]

    def watch() -> None:
        while True:
            resident.append(int(pathlib.Path("/proc/self/statm").read_text().split()[1]))
            if done.wait(0.02):
                return

    (watcher := threading.Thread(target=watch)).start()
    start = time.perf_counter()
    answers, first = ours(), time.perf_counter() - start
    done.set()
    watcher.join()
    times = race({"ours": ours, **rivals}, rounds, warm=rounds == 1)
    row = Row(work, times["ours"], first - times["ours"], max(resident) * mmap.PAGESIZE, 0)
    return row.against_each(times, targets), answers


def vmoe(args: argparse.Namespace) -> Iterator[Row]:
    """CIFAR-10's files, against the official model with the same weights behind Pillow."""
    files, classify = inputs.images(args), _classifying_images(args)
    yield classify("One image", [files[:1]])
    yield (tenth := classify("1,000 images", [files[:1000]]))
    yield classify("10,000 images", [files], rounds=1).tenfold(tenth)
    yield classify(_MIXED, _mixed(files))


def skim(args: argparse.Namespace) -> Iterator[Row]:
    """IMDb's reviews and SQuAD's questions, against each model's plain twin."""
    texts = [example.text for example in inputs.reviews(args, "test")]
    classify = _classifying_texts(args)
    yield classify("One review", [texts[:1]])
    yield (tenth := classify("1,000 reviews", [texts[:1000]]))
    yield classify("10,000 reviews", [texts[:10_000]], rounds=1).tenfold(tenth)
    yield classify("25,000 reviews", [texts], rounds=1, target=2)
    for threshold in (1.0, 1e-4):
        yield classify("500 reviews", [texts[:500]], threshold=threshold)
    yield classify(_MIXED, _mixed(texts))
    words = " ".join(texts[:1000]).split()
    yield (tenth := classify("One text of 10,000 words", [[" ".join(words[:10_000])]]))
    yield classify("One text of 100,000 words", [[" ".join(words[:100_000])]]).tenfold(tenth)

    ours, twin = (gatework.load(inputs.trained(args, name)) for name in ("reader", "reader-twin"))
    questions = list(read_inputs([str(inputs.find(args, inputs.SQUAD_DEV))], "utf-8"))
    for name, some in (("One question", questions[:1]), ("529 questions", questions[::20])):
        rate = np.mean([answer["skim_rate"] for answer in ours.predict(some[:1])])
        predict, rival = (functools.partial(each.predict, some) for each in (ours, twin))
        row, answers = raced(name, predict, {"twin": rival}, {"twin": skim_target(rate)}, 2)
        yield row._replace(work=f"{name}, {np.mean([a['skim_rate'] for a in answers]):.0%} skimmed")


def convs2s(args: argparse.Namespace) -> Iterator[Row]:
    """A model that fairseq trained on Multi30k, against fairseq at its best batch size."""
    texts = inputs.german(args)
    with fairseq_client.serving(args, args.fairseq_model) as call:
        translate = _translating(args, call)
        for beam in (5, 1):
            yield translate("20 calls of one sentence", [[text] for text in texts[:20]], beam, 2)
        yield translate("1,000 sentences", [texts[:1000]], 1, 2, batches=_FAIRSEQ_BATCHES)
        yield (
            tenth := translate("1,000 sentences", [texts[:1000]], 5, 2.5, batches=_FAIRSEQ_BATCHES)
        )
        yield translate("10,000 sentences", [texts[:10_000]], 5, rounds=1).tenfold(tenth)
        for beam in (2, 12):
            yield translate("300 sentences", [texts[1000:1300]], beam)
        runs = [" ".join(texts[1000 + 6 * n :][: 1 + n % 6]) for n in range(100)]
        yield translate("100 runs of 1 to 6 sentences", [runs], 5)
        yield translate(_MIXED, _mixed(texts), 5)


def on_8_devices(args: argparse.Namespace) -> Iterator[Row]:
    """The Skim-LSTM's twin has the 8 devices too. The other rivals have the same cores."""
    use_8_devices()
    yield _classifying_images(args)("1,000 images", [inputs.images(args)[:1000]])
    texts = [example.text for example in inputs.reviews(args, "test")[:1000]]
    yield _classifying_texts(args)("1,000 reviews", [texts])
    with fairseq_client.serving(args, args.fairseq_model) as call:
        yield _translating(args, call)("1,000 sentences", [inputs.german(args)[:1000]], 5)


def _classifying_images(args: argparse.Namespace) -> Callable[..., Row]:
    official.put_on_path(args)
    ours = gatework.load(inputs.trained(args, "cifar10"))
    model, saved = ours.model, official.saved(ours)
    theirs = {
        f"official, {n}": official_peer.predictor(saved, n) for n in official_peer.DISPATCHERS
    }

    def classify(work: str, calls: Sequence[list[str]], rounds: int = 3) -> Row:
        rivals = {name: _each(predict, calls) for name, predict in theirs.items()}
        row, answers = raced(work, _each(ours.predict, calls), rivals, {"official": LEVEL}, rounds)
        labels = theirs["official, indices, float32"](calls[0][:1000])
        _check_agreement(work, [answer["label"] for answer in answers], labels)
        return row._replace(flops=len(answers) * vmoe_jax.count_flops(model.network, 32))

    return classify


def _classifying_texts(args: argparse.Namespace) -> Callable[..., Row]:
    ours, twin = (gatework.load(inputs.trained(args, name)) for name in ("imdb", "imdb-twin"))

    def classify(
        work: str, calls: Sequence[list[str]], rounds: int = 3, target: float = 0, **dial: Any
    ) -> Row:
        predict = _each(functools.partial(ours.predict, **dial), calls)
        row, answers = raced(
            work, predict, {"twin": _each(twin.predict, calls)}, {"twin": 0}, rounds
        )
        flops, rate = inputs.skim_work(ours, [text for call in calls for text in call], answers)
        ratio = row.ratios[0]._replace(target=target or skim_target(rate))
        return row._replace(work=f"{work}, {rate:.0%} skimmed", flops=flops, ratios=[ratio])

    return classify


def _translating(args: argparse.Namespace, call: Callable[..., Any]) -> Callable[..., Row]:
    ours = gatework.load(inputs.multi30k_model(args))

    def translate(
        work: str,
        calls: Sequence[list[str]],
        beam: int,
        target: float = LEVEL,
        rounds: int = 2,
        batches: Sequence[int] = (128,),
    ) -> Row:
        work, last = f"{work}, beam {beam}", []

        def theirs(batch: int) -> None:
            last[:] = _each(
                lambda texts: call("translate", texts=texts, beam=beam, batch=batch), calls
            )()

        rivals = {f"fairseq {batch}": functools.partial(theirs, batch) for batch in batches}
        predict = _each(functools.partial(ours.predict, beam=beam), calls)
        row, answers = raced(work, predict, rivals, {"fairseq": target}, rounds)
        texts, found = [text for each in calls for text in each], [a["text"] for a in answers]
        _check_agreement(work, found, last)
        return row._replace(flops=inputs.translation_flops(ours, texts, found, beam))

    return translate


def _each(predict: Callable[[Any], list[Any]], calls: Sequence[Any]) -> Call:
    return lambda: [answer for items in calls for answer in predict(items)]


def _mixed(items: list[Any]) -> list[list[Any]]:
    return [items[200 * n :][:size] for n, size in enumerate(_CALL_SIZES)]


def _check_agreement(work: str, ours: Sequence[str], theirs: Sequence[str]) -> None:
    if (share := np.mean(list(map(operator.eq, ours, theirs)))) < 0.99:
        raise SystemExit(f"{work}: only {share:.1%} of the answers are the rival's.")
