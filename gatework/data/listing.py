"""Lists a folder to any depth: on a disk as it is walked, and in a bucket all at once."""

import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

from etils import epath
from etils.epath import backend

from gatework.storage import is_remote

# What macOS, Windows, Synology and Jupyter leave in folders, beside names that start with a dot.
_SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")


class File(NamedTuple):
    """A file as a listing describes it.

    Attributes:
        path: its full path or URL.
        size: in bytes.
        version: changes whenever the file is written. It is a time, or a bucket's own mark.
    """

    path: str
    size: int
    version: int | str


class Folder:
    """A folder on a disk, which is read when its entries are first needed."""

    def __init__(self, path: str) -> None:
        self.path = path

    @functools.cached_property
    def entries(self) -> dict[str, "File | Folder"]:
        """Its files and folders in the order of their names, without hidden and system files."""
        found = self._scan()
        return {name: found[name] for name in sorted(found) if not is_hidden(name)}

    @property
    def folders(self) -> dict[str, "Folder"]:
        """The entries that are folders."""
        return {name: entry for name, entry in self.entries.items() if isinstance(entry, Folder)}

    @property
    def files(self) -> dict[str, File]:
        """The entries that are files."""
        return {name: entry for name, entry in self.entries.items() if isinstance(entry, File)}

    def walk(self) -> Iterator[File]:
        """Yields the files at any depth, in the order of their paths' parts."""
        for entry in self.entries.values():
            if isinstance(entry, Folder):
                yield from entry.walk()
            else:
                yield entry

    def _scan(self) -> dict[str, "File | Folder"]:
        with os.scandir(self.path) as entries:
            return {entry.name: _describe(entry) for entry in entries}


class _ListedFolder(Folder):
    """A folder in a bucket, whose contents come from the listing of its root."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._files: dict[str, File] = {}
        self._folders: dict[str, _ListedFolder] = {}

    def add(self, file: File) -> None:
        """Puts `file` in its place under this folder."""
        *parents, name = file.path.removeprefix(f"{self.path}/").split("/")
        folder = self
        for parent in filter(None, parents):
            if parent not in folder._folders:
                folder._folders[parent] = _ListedFolder(f"{folder.path}/{parent}")
            folder = folder._folders[parent]
        if name:  # An object whose name ends in a slash only marks a folder.
            folder._files[name] = file

    def _scan(self) -> dict[str, File | Folder]:
        return {**self._files, **self._folders}


def list_folder(root: epath.Path) -> Folder:
    """Opens the folder `root`. In a bucket, this makes one request for each 1,000 files in it."""
    if not is_remote(root):
        return Folder(str(root))
    folder = _ListedFolder(str(root))
    for file in _objects_under(folder.path):
        folder.add(file)
    return folder


def is_hidden(name: str) -> bool:
    """Whether a file or folder of this name is hidden, an editor's backup or a system's own."""
    return name.startswith(".") or name.endswith("~") or name in _SYSTEM_FILES


def _describe(entry: os.DirEntry[str]) -> File | Folder:
    path = entry.path.removeprefix("./")  # That is how pathlib spells a path under ".".
    try:
        if entry.is_dir():
            return Folder(path)
        status = entry.stat()
    except OSError:  # It is a broken link, which is reported if it is read.
        return File(path, 0, 0)
    return File(path, status.st_size, status.st_mtime_ns)


def _objects_under(url: str) -> Iterator[File]:
    store = backend.fsspec_backend.fs(url)
    scheme, _, location = url.partition("://")
    if scheme != "gs":
        for name, facts in store.find(url, detail=True).items():
            yield File(f"{scheme}://{name.lstrip('/')}", facts["size"], str(facts))
        return
    # gcsfs's `find` silently stops at 10 million objects, and ImageNet-21k has 14 million.
    bucket, _, prefix = f"{location}/".partition("/")
    query = {"prefix": prefix, "fields": "items(name,size,generation),nextPageToken"}
    while True:
        page = store.call("GET", "b/{}/o", bucket, json_out=True, **query)
        for item in page.get("items", []):
            yield File(f"gs://{bucket}/{item['name']}", int(item["size"]), item["generation"])
        if "nextPageToken" not in page:
            return
        query["pageToken"] = page["nextPageToken"]
