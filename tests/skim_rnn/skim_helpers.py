"""What the Skim-RNN tests share."""

import csv

import jax
import numpy as np
from helpers import perturbed, train_args

FEATURES, INPUTS = 12, 5


def random_inputs(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, INPUTS), np.float32)


def random_variables(module, *inputs, seed=0):
    """Made without running `init`, whose orthogonal matrices are slow to compile."""
    shapes = jax.eval_shape(module.init, jax.random.key(0), *(inputs or [random_inputs(1, 1)]))
    variables = perturbed(jax.tree.map(lambda s: np.zeros(s.shape, s.dtype), shapes), 0.4, seed)
    if gate := variables["params"].get("gate"):
        gate["kernel"][:INPUTS] *= 4  # Or else the state may lock it onto one choice.
    return variables


def everything(layer, **fixed):
    """Jitted `(variables, inputs, **options) -> (carry, outputs, trace)`."""
    fixed |= {"return_carry": True, "return_trace": True}
    return jax.jit(lambda variables, x, **options: layer.apply(variables, x, **fixed, **options))


CUES = {"bad": ["awful", "dull", "boring"], "good": ["great", "lovely", "superb"]}
FILLER = ["the", "film", "was", "a", "story", "of", "and", "it", "with", "cast"]


def reviews(count, seed=0):
    """(text, label) pairs in which one word tells the label. One in four is bad."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        label = "good" if number % 4 else "bad"
        words = [*rng.choice(FILLER, rng.integers(3, 12)), rng.choice(CUES[label])]
        rows.append((" ".join(rng.permutation(words)), label))
    return rows


def write_table(path, rows, header=("text", "label"), **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows])
    return path


# Overrides of skim/text that learn the reviews in seconds.
TINY = {
    "data.buckets": 1,
    "data.val_fraction": 0.2,
    "model.features": 16,
    "model.small_features": 2,
    "model.embedding_features": 16,
    "model.word_dropout": 0.05,
    "model.dropout_rate": 0.05,
    "optimizer.learning_rate": 0.03,
    "optimizer.schedule": "constant",
    "optimizer.warmup": 0.0,
    "loss.anneal": 0.0,
    "train.steps": 100,
    "train.batch_size": 32,
    "train.eval_batch_size": 16,
}


def text_args(workdir, overrides):
    """The command line that trains the tiny model."""
    return train_args(workdir, overrides, "skim/text", TINY)
