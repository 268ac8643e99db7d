"""Writes a model as a `jax.export` artifact, with all that it takes to run it on raw inputs."""

import ast
import copy
import functools
import importlib.util
import io
import json
import pathlib
import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gatework import config as configs
from gatework import mesh as meshes
from gatework import targets, trained
from gatework import workdir as workdirs
from gatework.storage import replace_file
from gatework.task import Exportable, Metrics, Params, Program, Task

# An artifact has a path for each platform, which must run on the oldest of its chips.
_OLDEST = (targets.CPU, targets.CHIPS["t4"], targets.CHIPS["v4"])
PLATFORMS = tuple(target.platform for target in _OLDEST)
_MAX_BYTES = 2**31 - 2**24  # The artifact is a FlatBuffer, which ends at 2 GiB.

Arrays = dict[str, jax.Array]


def export(
    workdir: workdirs.PathLike,
    out: workdirs.PathLike,
    *,
    batch_size: int | None = None,
    length: int | None = None,
    checkpoint: str | int = "best",
    overrides: Mapping[str, Any] | None = None,
    task: Task | None = None,
) -> Metrics:
    """Writes the artifact `out`, and beside it the recipe `out.json` and the program `out.pyz`.

    Args:
        workdir: a trained or imported model.
        out: the file to write.
        batch_size: None makes it symbolic.
        length: the most tokens of a passage or a source sentence; None leaves it to the task.
        checkpoint: see `load`, as for `overrides` and `task`.
        overrides: config values to change. The dial is fixed as these leave it.
        task: the run's task.

    Returns:
        The "files" that were written, and the shapes of the "inputs" and "outputs".
    """
    path = workdirs.absolute(out)
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--out is {out}; name a file in a folder that exists.")
    for name, value in {"--batch-size": batch_size, "--length": length}.items():
        if value is not None and not configs.COUNT.accepts(value):
            raise ValueError(f"{name} is {value!r}; use {configs.COUNT.wording}.")
    restored = trained.restore(workdir, checkpoint, overrides, task)
    if path.is_relative_to(restored.run.path) and path.exists():
        raise ValueError(f"--out is {out}, which is part of the workdir; name another file.")
    if (size := sum(leaf.nbytes for leaf in jax.tree.leaves(restored.params))) > _MAX_BYTES:
        raise ValueError(f"The parameters take {size / 2**30:.1f} GiB, and an artifact holds 2.")

    programs = {target.platform: _program(restored, length, target) for target in _OLDEST}
    exported = _exported(programs, restored.params, batch_size)
    on_cpu = programs["cpu"]
    outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    (inputs,), _ = jax.tree.unflatten(exported.in_tree, exported.in_avals)
    shapes = {"inputs": _described(inputs), "outputs": _described(outputs)}
    recipe = {"task": restored.run.config.task, **shapes, "padding": on_cpu.padding}
    recipe |= {"files": sorted(on_cpu.files), **on_cpu.recipe}
    contents = {
        "": bytes(exported.serialize()),
        ".json": json.dumps(recipe, indent=1).encode(),
        **({".pyz": _zip_app(on_cpu.runner)} if on_cpu.runner else {}),
        **{f".{name}": file for name, file in on_cpu.files.items()},
    }
    files = {path.with_name(path.name + suffix): file for suffix, file in contents.items()}
    if not path.exists() and (taken := [target for target in files if target.exists()]):
        raise ValueError(f"--out is {out}, which would replace {taken[0]}; name another file.")
    for target, file in files.items():
        replace_file(target, file)
    return {"files": list(map(str, files)), "platforms": list(PLATFORMS), **shapes}


def _program(restored: trained.Trained, length: int | None, target: targets.Target) -> Program:
    if not isinstance(task := restored.task, Exportable):
        raise ValueError("This workdir's task cannot be exported; see gatework.task.Exportable.")
    config = copy.deepcopy(restored.run.config)
    configs.override(config, task.export_fields(config, target.platform == "cpu"))
    mesh = meshes.abstract(1, 1, target)
    return task.program(restored.task.build_model(config, restored.run.data.assets, mesh), length)


def _exported(
    programs: Mapping[str, Program], params: Params, batch_size: int | None
) -> jax.export.Exported:
    on_cpu = programs["cpu"]
    rows, free = jax.export.symbolic_shape("batch, length")
    inputs = {
        name: jax.ShapeDtypeStruct((batch_size or rows, *(n or free for n in shape)), dtype)
        for name, (shape, dtype) in on_cpu.inputs.items()
    }
    params = jax.device_get(on_cpu.prepare(params))

    def whole(inputs: Arrays) -> Arrays:
        # Or else compiling would fold each product of parameters, slowly.
        held = lax.optimization_barrier(params)
        paths: dict[str, Callable[[Arrays], Arrays]] = {}
        for platform, program in programs.items():
            path = functools.partial(program.function, held)
            paths[platform] = path if batch_size else functools.partial(_in_chunks, path, program)
        return lax.platform_dependent(inputs, **paths)

    return jax.export.export(jax.jit(whole), platforms=PLATFORMS)(inputs)


def _in_chunks(function: Callable[[Arrays], Arrays], program: Program, inputs: Arrays) -> Arrays:
    """Takes any number of rows through a function whose loops need to know how many they have."""
    rows, size = jax.tree.leaves(inputs)[0].shape[0], program.rows

    def chunk(start: jax.Array) -> Arrays:
        index = start + jnp.arange(size)
        take = functools.partial(jnp.take, indices=index, axis=0, fill_value=program.padding)
        return function(jax.tree.map(take, inputs))

    outputs = lax.map(chunk, size * jnp.arange((rows + size - 1) // size))
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[jnp.arange(rows)], outputs)


def _described(arrays: Mapping[str, Any]) -> Metrics:
    return {
        name: {
            "shape": [str(n) if jax.export.is_symbolic_dim(n) else n for n in array.shape],
            "dtype": str(array.dtype),
        }
        for name, array in arrays.items()
    }


def _zip_app(runner: str) -> bytes:
    """`runner` and the modules of ours that it needs, so that it treats inputs just as we do."""
    start = f"import gatework.standalone, {runner}\ngatework.standalone.main({runner})\n"
    sources, waiting = {"__main__.py": start}, ["gatework.standalone", runner]
    packages = {name.partition(".")[0] for name in waiting}
    while waiting:
        parts = (name := waiting.pop()).split(".")
        if parts[0] not in packages or (file := "/".join(parts) + ".py") in sources:
            continue
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin
        if spec.submodule_search_locations is None:
            sources[file] = pathlib.Path(spec.origin).read_text("utf-8")
            waiting += _imported(sources[file], packages)
        # The packages' own __init__ files would import Flax.
        sources |= {"/".join([*parts[:n], "__init__.py"]): "" for n in range(1, len(parts))}
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as app:
        for file, source in sorted(sources.items()):
            app.writestr(zipfile.ZipInfo(file), source)
    return archive.getvalue()


def _imported(source: str, packages: set[str]) -> list[str]:
    """The modules of `packages` that `source` takes names from, or takes whole."""
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] in packages:
            is_package = hasattr(importlib.import_module(name := str(node.module)), "__path__")
            modules += [f"{name}.{alias.name}" for alias in node.names] if is_package else [name]
    return modules
