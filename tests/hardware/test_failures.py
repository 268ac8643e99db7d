"""A machine's own failures end in one message, and spoil no checkpoint."""

import os
import subprocess
import sys

import fake_gcs
import jax
import jax.numpy as jnp
import pytest
from helpers import REFERENCE, snapshot, start_command, train_args

from gatework import checkpoints, failures


def exhaust_the_device(*arguments, **options):
    jnp.zeros(2**50, jnp.uint8).block_until_ready()


def test_a_device_out_of_memory(train, tmp_path, monkeypatch):
    monkeypatch.setattr("gatework.training.state.Stepper.initial_state", exhaust_the_device)
    message = train(tmp_path / "run", status=2)
    assert "ran out of memory" in message and "train.batch_size" in message


def test_a_checkpoint_that_does_not_fit_is_not_called_damaged(train, trained, monkeypatch):
    before = snapshot(trained / "checkpoints")
    monkeypatch.setattr(checkpoints.ocp, "load_checkpointables", exhaust_the_device)
    message = train(trained, {"mesh.expert": 4, "train.steps": 30}, status=2)
    assert "ran out of memory" in message and "damaged" not in message
    assert snapshot(trained / "checkpoints") == before


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (
            jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Error allocating device buffer"),
            "memory",
        ),
        (ValueError("PERMISSION_DENIED: Error reading gs://bucket/run"), "Cloud Storage"),
        (ValueError("RESOURCE_EXHAUSTED: No space left on device"), None),
        (ValueError("Line 3 has no label: 'The app ran out of memory'"), None),
        (ValueError("The classes are 400, 401"), None),
        (PermissionError("Permission denied: 'run'"), None),
    ],
    ids=str,
)
def test_what_is_recognised(error, words):
    message = failures.message_for(error)
    assert words in message if words else message is None


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("place", ["workdir", "data"])
def test_a_bucket_that_refuses_access(place, status, images, tmp_path):
    class Refusing(fake_gcs.Handler):
        def refuse(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = b'{"error": {"code": %d, "message": "Anonymous caller has no access."}}' % status
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = do_PUT = do_DELETE = refuse

    workdir = "gs://bucket/run" if place == "workdir" else tmp_path / "run"
    data = "gs://bucket/data" if place == "data" else images
    with fake_gcs.serving() as store:
        store.RequestHandlerClass = Refusing
        process = start_command(*train_args(workdir, {"data.path": data}), env=store.env)
        _, stderr = process.communicate()
    assert process.returncode == 2 and "Traceback" not in stderr, stderr
    assert "gcloud auth application-default login" in stderr.splitlines()[-1]


# A stand-in for a slice's TPU runtime: like the real one, it waits for the other workers.
ON_ONE_WORKER = """
import sys, time, jax.extend.backend
from gatework import backends, cli

jax.extend.backend.register_backend_factory("waiting", lambda: time.sleep(600), priority=300)
jax.config.update("jax_platforms", "waiting,cpu")
backends._TPU_START_SECONDS = 1
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.fixture
def on_one_worker(tmp_path):
    (tmp_path / "libtpu.py").write_text("def get_library_path():\n    return None\n")

    def run(*arguments, **env):
        command = [sys.executable, "-c", ON_ONE_WORKER, *map(str, arguments)]
        options = {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": 300}
        return subprocess.run(command, env=os.environ | env, **options)

    return run


def test_plan_export_and_import_leave_a_slice_s_tpu_alone(on_one_worker, trained, tmp_path):
    commands = [
        ["plan", "--config=vmoe/images", "--devices=1", "--config.model.depth=2"],
        ["export", f"--workdir={trained}", f"--out={tmp_path / 'model.jax'}", "--batch-size=1"],
        ["import", "vmoe", REFERENCE / "vmoe" / "tiny", f"--workdir={tmp_path / 'imported'}"],
    ]
    for command in commands:
        done = on_one_worker(*command)
        assert done.returncode == 0, done.stderr


def test_predict_on_one_worker_runs_or_says_what_to_set(on_one_worker, trained, images):
    command = "predict", f"--workdir={trained}", images / "red" / "000.png"
    known = on_one_worker(*command, TPU_WORKER_HOSTNAMES="a,b")
    assert '"label": "red"' in known.stdout and "runs on its CPU" in known.stderr
    unknown = on_one_worker(*command)
    assert unknown.returncode == 2 and "Set JAX_PLATFORMS=cpu" in unknown.stderr
