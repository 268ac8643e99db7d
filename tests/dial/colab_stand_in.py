"""Makes a kernel look like Colab's before its first cell. It imports nothing of the project."""

import errno
import os
import pathlib
import sys
import types


def start(uploads=()):
    """Provides `google.colab`, whose upload dialog gives the files `uploads`."""
    colab = types.ModuleType("google.colab")
    colab.drive = types.SimpleNamespace(mount=_mount)
    colab.files = types.SimpleNamespace(upload=lambda: dict.fromkeys(uploads, b""))
    colab.output = types.SimpleNamespace()  # JAX's debugger imports it.
    sys.modules["google.colab"] = colab


def _mount(mountpoint):
    """A folder in which, as on Drive, Python can make no links."""
    pathlib.Path(mountpoint, "MyDrive").mkdir(parents=True, exist_ok=True)

    def refuse_links(event, args):
        if event in ("os.link", "os.symlink") and os.path.abspath(args[1]).startswith(mountpoint):
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    sys.addaudithook(refuse_links)
