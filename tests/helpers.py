"""What several test files share."""

import hashlib
import json
import os
import pathlib
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from PIL import Image

ROOT = pathlib.Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"


def shared(name):
    if not (path := ROOT.parent / "shared" / name).exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def assert_trees_close(got, want, tolerance):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), got, want
    )


def assert_trees_identical(got, want):
    jax.tree.map(np.testing.assert_array_equal, got, want)


def perturbed(tree, scale=0.1, seed=0):
    """Fresh parameters have equal experts and a zero head, which would hide mistakes."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: np.asarray(x) + scale * rng.standard_normal(x.shape, np.float32), tree
    )


def snapshot(folder):
    """A hash of every file under `folder`."""
    files = [path for path in pathlib.Path(folder).rglob("*") if path.is_file()]
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def metric_rows(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def start_command(*args, devices=1, env=None):
    """`gatework ARGS` as a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "gatework", *map(str, args)],
        env={**os.environ, "JAX_NUM_CPU_DEVICES": str(devices), **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_command(*args, **options):
    stdout, stderr = (process := start_command(*args, **options)).communicate()
    assert process.returncode == 0, stderr
    return json.loads(stdout)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def start_hosts(*commands, devices=1):
    """A process for each command. With all three flags given, JAX detects no cluster."""
    flags = [
        "--distributed",
        f"--coordinator-address={free_address()}",
        f"--num-processes={len(commands)}",
    ]
    return [
        start_command(*command, *flags, f"--process-id={index}", devices=devices)
        for index, command in enumerate(commands)
    ]


def finish(processes, timeout=200):
    """The output, the messages and the status of each. All are read at once, or one could block."""
    with ThreadPoolExecutor(len(processes)) as pool:
        try:
            return list(
                pool.map(lambda p: (*p.communicate(timeout=timeout), p.returncode), processes)
            )
        finally:
            for process in processes:
                process.kill()


def prepare_tfds(folder, dataset, features, splits):
    """Writes a real array_record dataset, with TFDS's cloud look-ups off."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])

    # A worker may set a fixture up twice, and TFDS refuses to register a name again.
    with tfds.core.registered.skip_registration():

        class Builder(tfds.core.GeneratorBasedBuilder):
            name, VERSION = dataset, tfds.core.Version("1.0.0")

            def _info(self):
                spec = tfds.features.FeaturesDict(features(tfds))
                return tfds.core.DatasetInfo(builder=self, features=spec)

            def _split_generators(self, manager):
                return {split: self._generate_examples(rows) for split, rows in splits.items()}

            def _generate_examples(self, rows):
                return enumerate(rows)

    Builder(data_dir=folder, file_format="array_record").download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )


COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def noisy_image(colour, rng, size=(16, 16)):
    noise = rng.normal(0, 25, (size[1], size[0], 3))
    return (np.array(COLOURS[colour]) + noise).clip(0, 255).astype(np.uint8)


def write_classes(root, per_class=20, seed=0, colours=tuple(COLOURS)):
    """Class folders of noisy colours, in assorted sizes."""
    rng = np.random.default_rng(seed)
    for colour in colours:
        (root / colour).mkdir(parents=True)
        for i in range(per_class):
            pixels = noisy_image(colour, rng, rng.integers(12, 40, 2))
            Image.fromarray(pixels).save(root / colour / f"{i:03}.png")
    return root


# Overrides of vmoe/images that learn the colours in seconds, with every source of noise on.
TINY = {
    "data.image_size": 8,
    "data.val_fraction": 0.2,
    "augment.flip": True,
    "augment.mixup": 0.2,
    "model.patch_size": 4,
    "model.pooling": "token",
    "model.depth": 2,
    "model.width": 16,
    "model.mlp_dim": 16,
    "model.group_images": 2,
    "model.dropout_rate": 0.1,
    "optimizer.learning_rate": 0.01,
    "train.steps": 20,
    "train.batch_size": 16,
    "train.log_every": 1,
    "train.eval_every": 10,
    "train.checkpoint_every": 10,
}


def train_args(workdir, overrides, config="vmoe/images", tiny=TINY):
    """The command line that trains the tiny model."""
    flags = [f"--config.{key}={value}" for key, value in (tiny | overrides).items()]
    return ["train", f"--config={config}", f"--workdir={workdir}", *flags]
