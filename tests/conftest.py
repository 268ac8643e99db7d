import gc
import json
import logging
import os
import shutil

import jax
import pytest
from helpers import train_args, write_classes

from gatework import cli

os.environ["JAX_PLATFORMS"] = "cpu"  # For child processes.
os.environ["GATEWORK_MIRROR"] = "file:///nowhere"  # No test may download from a real address.
jax.config.update("jax_platforms", "cpu")
# The programs here are tiny, so most of a test's time would go into optimising their machine code.
quick = os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1") == "1"
jax.config.update("jax_disable_most_optimizations", quick)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "warn")
# Tracing makes many objects, and each full sweep visits them all.
gc.set_threshold(50_000, 20, 100)


def pytest_make_parametrize_id(val):
    """Workers must agree on each test's name, and bytes may hold a time, as gzip's do."""
    return "bytes" if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests compile the same tiny programs: in each worker, and in child processes."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "xla")
    settings = {"compilation_cache_dir": folder, "persistent_cache_min_compile_time_secs": 0.03}
    for name, value in settings.items():
        os.environ[f"JAX_{name.upper()}"] = str(value)
        jax.config.update(f"jax_{name}", value)


@pytest.fixture
def optimised():
    """The machine code that users run, for a test of its rounding."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", quick)


@pytest.fixture(autouse=True)
def logging_as_in_a_library():
    """Undoes what the command does to the package's logger, so that `caplog` sees its records."""
    log = logging.getLogger("gatework")
    log.handlers, log.propagate = [], True


@pytest.fixture
def command(capsys):
    """Runs `gatework ARGS` in this process. Returns its JSON lines, or else its one message."""

    def run(*args, status=0):
        capsys.readouterr()
        got = cli.main([str(arg) for arg in args])
        stdout, stderr = capsys.readouterr()
        assert got == status, stderr
        if status == 0:
            return [json.loads(line) for line in stdout.splitlines()]
        (message,) = (line for line in stderr.splitlines() if line.startswith("gatework: "))
        assert stderr.endswith(f"{message}\n")
        return message

    return run


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("images"))


@pytest.fixture
def train(command, images):
    """Trains the tiny V-MoE. Returns its result, or else its message."""

    def run(workdir, overrides=None, status=0):
        output = command(
            *train_args(workdir, {"data.path": images, **(overrides or {})}), status=status
        )
        return output if status else output[0]

    return run


@pytest.fixture(scope="session")
def _trained(tmp_path_factory, images):
    workdir = tmp_path_factory.mktemp("trained")
    assert cli.main(train_args(workdir, {"data.path": images, "mesh.expert": 4})) == 0
    return workdir


@pytest.fixture
def trained(_trained, tmp_path):
    """A finished run on 8 devices, moved away from where it was trained."""
    return shutil.copytree(_trained, tmp_path / "moved run")
