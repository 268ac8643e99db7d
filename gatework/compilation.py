"""Shortens compilation, and keeps its results in a folder that is the user's alone."""

import contextlib
import functools
import logging
import os
import pathlib
import stat
from typing import Any

import jax
from jax.sharding import Mesh

from gatework import targets

log = logging.getLogger(__name__)

_MOST_BYTES = 2**30
_WORTH_KEEPING_SECONDS = 0.1  # Loading a program takes about a tenth as long as compiling it.


def jit(function: Any, mesh: Mesh, *, is_inference: bool = False, **options: Any) -> Any:
    """`jax.jit`, with the compiler options that suit the devices of `mesh`."""
    platform = targets.of_mesh(mesh).platform
    compiler_options: dict[str, Any] = {}
    if platform == "cpu" and not jax.config.values["jax_disable_most_optimizations"]:
        # LLVM's top level takes a third longer to compile, and gains nothing.
        compiler_options["xla_backend_optimization_level"] = 2
    if is_inference and platform in ("cpu", "cuda"):
        # XLA skips some roundings to bfloat16, and which ones depends on the size of the batch.
        compiler_options["xla_allow_excess_precision"] = False
    return jax.jit(function, compiler_options=compiler_options or None, **options)


@functools.cache
def use_cache() -> None:
    """Turns JAX's persistent cache on, unless the user has set it up or turned it off."""
    # On several GPUs, cuDNN's attention puts the address of a callback into the program, and so
    # into its key. The callback's code is JAX's own, whose version is in the key anyway.
    if "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY" not in os.environ:
        jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    # Only the first host would write, and hosts must agree on whether to compile.
    if not jax.config.values["jax_enable_compilation_cache"] or jax.distributed.is_initialized():
        return
    home = os.environ.get("XDG_CACHE_HOME", "")
    home = home if os.path.isabs(home) else os.path.expanduser("~/.cache")
    try:
        folder = private_folder(pathlib.Path(home))
        prune(folder, _MOST_BYTES)
    except OSError as error:
        log.warning("Compiled programs are not kept: %s. Set XDG_CACHE_HOME to change that.", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_KEEPING_SECONDS)


def private_folder(home: pathlib.Path) -> pathlib.Path:
    """Makes our folder in `home`. Its files are run as code, so no one else may replace them."""
    home.mkdir(0o700, parents=True, exist_ok=True)
    (folder := home.resolve() / "gatework").mkdir(0o700, exist_ok=True)
    if os.name == "posix":  # On Windows, a user's profile is private as a whole.
        own, above = folder.lstat(), folder.parent.stat()
        if own.st_uid != os.getuid() or folder.is_symlink():
            raise PermissionError(f"{folder} is not a folder of this user's own")
        is_open = above.st_mode & stat.S_IWOTH and not above.st_mode & stat.S_ISVTX
        if is_open or above.st_uid not in (0, own.st_uid):
            raise PermissionError(f"other users can replace what is in {folder.parent}")
        if own.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError(f"other users can write in {folder}")
        folder.chmod(0o700)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is read-only")
    return folder


def prune(folder: pathlib.Path, most_bytes: int) -> None:
    """Deletes the entries that were used longest ago, and those that a full disk left empty.

    JAX's own limit stops working for good once a process is killed between an entry's two files.
    """
    with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
        entries, total = {path: path.stat() for path in folder.glob("*-cache")}, 0
        for path in sorted(entries, key=lambda path: -entries[path].st_atime):
            total += entries[path].st_size
            if total > most_bytes or not entries[path].st_size:
                path.unlink()
