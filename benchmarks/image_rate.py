"""Measures how many training images one core prepares in a second, and the cores that a chip needs.

    python benchmarks/image_rate.py --data=FOLDER
    python benchmarks/image_rate.py --data=tfds:NAME --tfds-dir=DIR

The data should be a few thousand photos of ImageNet's size. Time is this process's CPU time, and
the configs take turns, so that other work on the machine affects them little and alike. A Markdown
table of the medians goes to stdout.
"""

import argparse
import statistics
import time

from ml_collections import ConfigDict
from timing import print_row

from gatework import config as configs
from gatework import mesh as meshes
from gatework.targets import CHIPS
from vmoe_jax import task
from vmoe_jax.data.batches import ImageBatches

CONFIGS = (
    "s32_imagenet",
    "s32_imagenet_384",
    "b16_imagenet21k",
    "b16_imagenet_384",
    "l16",
    "h14",
    "15b",
)
CHIP_NAMES = ("v4", "v5e", "v5p", "v6e", "h100")
SHARE_OF_PEAK = 0.4
BATCH_SIZE = 256


def images_per_cpu_second(data: ImageBatches, index: int) -> float:
    """Returns the rate at which one batch is read, decoded, augmented and stacked."""
    start = time.process_time()
    data.train_batch(index)
    return data.batch_size / (time.process_time() - start)


def flops_per_image(config: ConfigDict) -> float:
    """Counts the FLOPs of the forward and the backward pass for one image."""
    model = task.build_model(config, task.guess_assets(config), meshes.for_training(1))
    return model.training_flops(task.batch_shapes(config, 1)) / config.train.batch_size


def main() -> None:
    """Prints a row for each config."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True, help="a folder of class folders, or tfds:NAME")
    parser.add_argument("--tfds-dir", default="")
    parser.add_argument("--batches", type=int, default=15)
    args = parser.parse_args()

    chosen = {name: configs.load(f"vmoe/{name}") for name in CONFIGS}
    for config in chosen.values():
        config.data.update(path=args.data, tfds_dir=args.tfds_dir, val_fraction=0.0)
        config.train.batch_size = BATCH_SIZE
    datasets = {name: task.open_data(config, None) for name, config in chosen.items()}
    rates: dict[str, list[float]] = {name: [] for name in CONFIGS}
    for index in range(args.batches):
        for name, data in datasets.items():
            rates[name].append(images_per_cpu_second(data, index))

    columns = [f"Cores for each {chip}" for chip in CHIP_NAMES]
    print_row("Config", "Images per CPU-second", "GFLOP per image", *columns, header=True)
    for name, config in chosen.items():
        rate = statistics.median(rates[name])
        flops = flops_per_image(config)
        needed = [SHARE_OF_PEAK * CHIPS[chip].rates.flops / flops for chip in CHIP_NAMES]
        cores = [f"{images / rate:.2f}" for images in needed]
        print_row(f"`vmoe/{name}`", f"{rate:.0f}", f"{flops / 1e9:,.1f}", *cores)


if __name__ == "__main__":
    main()
