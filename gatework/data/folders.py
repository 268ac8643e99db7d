"""Reads a folder that holds a folder of files for each class."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from gatework.data.listing import File, Folder, is_hidden, list_folder
from gatework.data.sources import report_skipped, split_name
from gatework.storage import children


class Labelled(NamedTuple):
    """Files, each with an index into `classes` among the `labels`."""

    files: list[File]
    labels: list[int]
    classes: list[str]


@dataclasses.dataclass(frozen=True)
class Folders:
    """Finds files of one kind.

    Attributes:
        noun: what a file holds, for messages.
        suffixes: in lower case, the most usual first.
    """

    noun: str
    suffixes: tuple[str, ...]

    def read(self, root: Folder) -> dict[str, Labelled]:
        """The splits of `root/SPLIT/CLASS/...`, or else `root/CLASS/...` as "train"."""
        named = self._split_folders(root)
        if not named:
            return {"train": self._read_classes(root, complete=True)}

        splits = {}
        for spelling, folder in named.items():
            name = split_name(spelling) or ""
            if name in splits:
                raise ValueError(
                    f"{root.path} has two folders for the split {name!r}; remove or merge one."
                )
            splits[name] = self._read_classes(folder, complete=name == "train")
        others = [name for name in root.entries if name not in named]
        report_skipped(f"item(s) in {root.path} that are no split with class folders", others)
        return splits

    def any_in_subfolders(self, root: Folder) -> bool:
        """Whether any folder in `root` has such a file somewhere under it."""
        return any(any(map(self._matches, folder.walk())) for folder in root.folders.values())

    def find(self, paths: Sequence[str]) -> list[str]:
        """The files among `paths`, and those of this kind under the folders among them."""
        found: list[str] = []
        stray: list[str] = []
        for name in paths:
            path = epath.Path(name)
            if not path.exists():
                raise ValueError(
                    f"{name} does not exist; name {self.noun} files, or folders of them."
                )
            if not path.is_dir():
                found.append(name)
                continue
            files = self._walk(list_folder(path), stray)
            if not files:
                raise ValueError(f"{name} holds no {self.noun} files.")
            found += [file.path for file in files]
        report_skipped(f"file(s) that are not {self.noun}s", stray)
        return found

    def _split_folders(self, root: Folder) -> dict[str, Folder]:
        """The folders of `root` that are splits. One called "train" may be a class of trains."""
        named = {name: folder for name, folder in root.folders.items() if split_name(name)}
        if len(named) < len(root.folders):
            named = {
                name: folder
                for name, folder in named.items()
                if not any(map(self._matches, folder.files.values()))
            }
        elif named and not any(folder.folders for folder in named.values()):
            raise self._no_classes(named[max(named)])
        return {name: folder for name, folder in named.items() if folder.folders}

    def _no_classes(self, root: Folder) -> ValueError:
        example = epath.Path(root.path) / "cat" / f"first{self.suffixes[0]}"
        return ValueError(
            f"{root.path} holds no class folders with {self.noun}s; put each {self.noun} in a "
            f"folder named after its class, such as {example}."
        )

    def _read_classes(self, root: Folder, *, complete: bool) -> Labelled:
        """With `complete`, a class without files is an error: nothing could be learned of it."""
        found = Labelled([], [], [])
        stray: list[str] = []
        loose: list[str] = []
        for name, entry in root.entries.items():
            if isinstance(entry, File):
                (loose if self._matches(entry) else stray).append(entry.path)
            elif files := self._walk(entry, stray):
                found.files.extend(files)
                found.labels.extend([len(found.classes)] * len(files))
                found.classes.append(name)
            elif complete:
                raise ValueError(
                    f"The class folder {entry.path} holds no {self.noun}s; fill or remove it."
                )
        if not found.files:
            raise self._no_classes(root)
        report_skipped(f"file(s) that are not {self.noun}s", stray)
        report_skipped(f"{self.noun}(s) outside any class folder", loose)
        return found

    def _walk(self, folder: Folder, stray: list[str]) -> list[File]:
        """The files of this kind under `folder`; its other files are added to `stray`."""
        files = []
        for file in folder.walk():
            if self._matches(file):
                files.append(file)
            else:
                stray.append(file.path)
        return files

    def _matches(self, file: File) -> bool:
        return file.path.lower().endswith(self.suffixes)


def entries(folder: epath.Path) -> list[epath.Path]:
    """What `folder` holds, by name, without hidden and system files."""
    found = sorted(children(folder), key=lambda entry: entry.name)
    return [entry for entry in found if not is_hidden(entry.name)]
