"""Imports run one way, and importing a model is light."""

import ast
import graphlib
import subprocess
import sys

import pytest
from helpers import ROOT

# For each family, its application code. The rest of it is model code.
APPLICATION = {
    family: {"task", "data", "exported", "standalone", "trial", *others.split()}
    for family, others in {
        "convs2s": "translator inference answers objective pictures text fairseq",
        "skim": "classifier jumper objective fields pictures qa",
        "vmoe_jax": "classifier dial importers analysis",
    }.items()
}
MODEL_IMPORTS = {"jax", "flax", "chex", "numpy", "msgpack", "etils", *sys.stdlib_module_names}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ["gatework", *APPLICATION])
def test_imports_run_one_way(package):
    files = list((ROOT / package).rglob("*.py"))
    assert files
    for file in files:
        part = file.relative_to(ROOT / package).parts[0].removesuffix(".py")
        is_model = package in APPLICATION and part not in APPLICATION[package]
        for name in imported_by(file):
            top, *rest = name.split(".")
            assert top == package or top not in APPLICATION, (file, name)
            assert not any(word.startswith("_") for word in rest), (file, name)
            if is_model:
                own = top == package and rest[0] not in APPLICATION[package]
                assert own or top in MODEL_IMPORTS, (file, name)


def test_no_imports_form_a_circle():
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts): file
        for package in ("gatework", *APPLICATION)
        for file in (ROOT / package).rglob("*.py")
    }
    graph = {
        module: {m for name in imported_by(file) for m in (name, name.rpartition(".")[0])}
        for module, file in files.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("gatework.task") < order.index("skim.task")


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("family", APPLICATION)
def test_importing_a_family_has_no_side_effects(family):
    run_python(f"""
import sys, jax, flax.linen
before = dict(jax.config.values)
import {family}
assert dict(jax.config.values) == before
heavy = {{"gatework", "orbax", "grain", "tensorflow_datasets", "matplotlib", "PIL", "flax.nnx"}}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 3)  # Raises if a backend has started.
""")


def test_listing_configs_needs_no_jax():
    run_python(
        "import sys, gatework.cli; gatework.cli.main(['configs']); assert 'jax' not in sys.modules"
    )
