"""Reads a folder that holds a folder of files for each class."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from gatework.data.sources import report_skipped, split_name
from gatework.storage import children

# What macOS, Windows, Synology and Jupyter leave in folders, beside names that start with a dot.
_SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")


class Labelled(NamedTuple):
    """Pairs of a path and an index into `classes`."""

    examples: list[tuple[str, int]]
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

    def read(self, root: epath.Path) -> dict[str, Labelled]:
        """The splits of `root/SPLIT/CLASS/...`, or else `root/CLASS/...` as "train"."""
        named = self._split_folders(root)
        if not named:
            return {"train": self._read_classes(root, complete=True)}

        splits = {}
        for folder in named:
            name = split_name(folder.name) or ""
            if name in splits:
                raise ValueError(
                    f"{root} has two folders for the split {name!r}; remove or merge one."
                )
            splits[name] = self._read_classes(folder, complete=name == "train")
        others = [entry.name for entry in entries(root) if entry not in named]
        report_skipped(f"item(s) in {root} that are no split with class folders", others)
        return splits

    def any_in_subfolders(self, root: epath.Path) -> bool:
        """Whether any folder in `root` has such a file somewhere under it."""
        return any(self._walk(folder, []) for folder in self._subfolders(root))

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
            files = self._walk(path, stray) if path.is_dir() else [name]
            if not files:
                raise ValueError(f"{name} holds no {self.noun} files.")
            found += files
        report_skipped(f"file(s) that are not {self.noun}s", stray)
        return found

    def _split_folders(self, root: epath.Path) -> list[epath.Path]:
        """The folders of `root` that are splits. One called "train" may be a class of trains."""
        folders = self._subfolders(root)
        named = [folder for folder in folders if split_name(folder.name)]
        if len(named) < len(folders):
            named = [folder for folder in named if not any(map(self._matches, entries(folder)))]
        elif named and not any(map(self._subfolders, named)):
            raise self._no_classes(named[-1])
        return [folder for folder in named if self._subfolders(folder)]

    def _no_classes(self, root: epath.Path) -> ValueError:
        example = root / "cat" / f"first{self.suffixes[0]}"
        return ValueError(
            f"{root} holds no class folders with {self.noun}s; put each {self.noun} in a folder "
            f"named after its class, such as {example}."
        )

    def _read_classes(self, root: epath.Path, *, complete: bool) -> Labelled:
        """With `complete`, a class without files is an error: nothing could be learned of it."""
        found = Labelled([], [])
        stray: list[str] = []
        loose: list[str] = []
        for entry in entries(root):
            if not entry.is_dir():
                (loose if self._matches(entry) else stray).append(str(entry))
            elif files := self._walk(entry, stray):
                found.examples.extend((file, len(found.classes)) for file in files)
                found.classes.append(entry.name)
            elif complete:
                raise ValueError(
                    f"The class folder {entry} holds no {self.noun}s; fill or remove it."
                )
        if not found.examples:
            raise self._no_classes(root)
        report_skipped(f"file(s) that are not {self.noun}s", stray)
        report_skipped(f"{self.noun}(s) outside any class folder", loose)
        return found

    def _walk(self, folder: epath.Path, stray: list[str]) -> list[str]:
        """The files of this kind under `folder`; its other files are added to `stray`."""
        files = []
        for entry in entries(folder):
            if self._matches(entry):  # By name first, which saves a look at the disk for each.
                files.append(str(entry))
            elif entry.is_dir():
                files += self._walk(entry, stray)
            else:
                stray.append(str(entry))
        return files

    def _matches(self, path: epath.Path) -> bool:
        return path.name.lower().endswith(self.suffixes)

    def _subfolders(self, folder: epath.Path) -> list[epath.Path]:
        return [entry for entry in entries(folder) if not self._matches(entry) and entry.is_dir()]


def entries(folder: epath.Path) -> list[epath.Path]:
    """What `folder` holds, by name, without hidden and system files."""
    found = sorted(children(folder), key=lambda entry: entry.name)
    return [e for e in found if not e.name.startswith(".") and e.name not in _SYSTEM_FILES]
