"""One of two processes whose `jax.process_index()` is the other's id, as on a TPU pod.

Its arguments are the coordinator's address, its id, and a folder for the runs.
"""

import json
import pathlib
import sys
import tempfile

import jax
from jax._src.distributed import global_state

import gatework
from gatework import targets
from gatework.checking.steps import config_with


def join(address, process_id):
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, process_id, **options)
    global_state.process_id = 1 - process_id
    jax.devices()
    global_state.process_id = process_id
    assert jax.process_index() == 1 - process_id


def life_of(name, data, runs):
    trial = gatework.task.installed()[name].load().trial(data, 2, targets.CPU)
    shared = {"mesh.shard_params": True, "train.log_every": 1}

    def train(workdir, fields):
        return gatework.train(config_with(trial.config, trial.small, shared, fields), workdir)

    train(runs / name, {"train.steps": 2})
    resumed = train(runs / name, {"train.steps": 4})
    evaluated = gatework.evaluate(runs / name, checkpoint="latest")
    start = {"init.from_workdir": str(runs / name), "optimizer.learning_rate": 1e-12}
    tuned = train(runs / f"{name}-tuned", {"train.steps": 1, **start})
    return {"resumed": resumed, "evaluated": evaluated, "tuned": tuned}


if __name__ == "__main__":
    address, process_id, runs = sys.argv[1:]
    join(address, int(process_id))
    with tempfile.TemporaryDirectory() as data:
        names = ["convs2s", "skim", "skim_qa", "vmoe"]
        lives = {name: life_of(name, pathlib.Path(data), pathlib.Path(runs)) for name in names}
    pathlib.Path(runs, f"{process_id}.json").write_text(json.dumps(lives))
