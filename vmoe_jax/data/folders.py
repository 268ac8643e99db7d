"""Reads a folder of image files for each class."""

from collections.abc import Sequence

from etils import epath

from gatework.sources import report_skipped, split_name
from vmoe_jax.data.photos import SUFFIXES
from vmoe_jax.data.source import Source, Split

# What macOS, Windows, Synology and Jupyter leave in folders, beside names that start with a dot.
_SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir")


def read_folders(root: epath.Path) -> Source:
    """Reads `root/CLASS/...` or `root/SPLIT/CLASS/...`."""
    named = _split_folders(root)
    if not named:
        return Source({"train": _read_classes(root, complete=True)})

    splits = {}
    for folder in named:
        name = split_name(folder.name) or ""
        if name in splits:
            raise ValueError(f"{root} has two folders for the split {name!r}; remove or merge one.")
        splits[name] = _read_classes(folder, complete=name == "train")
    others = [entry.name for entry in _entries(root) if entry not in named]
    report_skipped(f"item(s) in {root} that are no split with class folders", others)
    return Source(splits)


def holds_images(root: epath.Path) -> bool:
    """Whether any folder in `root` has an image file somewhere under it."""
    return any(_walk(folder, []) for folder in _subfolders(root))


def find_images(paths: Sequence[str]) -> list[str]:
    """The files among `paths`, and the images anywhere in the folders among them, in order."""
    found: list[str] = []
    stray: list[str] = []
    for name in paths:
        path = epath.Path(name)
        if not path.exists():
            raise ValueError(f"{name} does not exist; name image files, or folders of them.")
        images = _walk(path, stray) if path.is_dir() else [name]
        if not images:
            raise ValueError(f"{name} holds no image files.")
        found += images
    report_skipped("file(s) that are not images", stray)
    return found


def _split_folders(root: epath.Path) -> list[epath.Path]:
    """The folders of `root` that are splits. One called "train" may also be a class of trains."""
    folders = _subfolders(root)
    named = [folder for folder in folders if split_name(folder.name)]
    if len(named) < len(folders):
        named = [folder for folder in named if not any(map(_is_image, _entries(folder)))]
    elif named and not any(map(_subfolders, named)):
        raise _no_classes(named[-1])
    return [folder for folder in named if _subfolders(folder)]


def _no_classes(root: epath.Path) -> ValueError:
    return ValueError(
        f"{root} holds no class folders with images; put each image in a folder named after its "
        f"class, such as {root / 'cat' / 'photo.jpg'}."
    )


def _read_classes(root: epath.Path, *, complete: bool) -> Split:
    """With `complete`, a class without images is an error: nothing could be learned of it."""
    examples: list[tuple[str, int]] = []
    classes: list[str] = []
    stray: list[str] = []
    loose: list[str] = []
    for entry in _entries(root):
        if not entry.is_dir():
            (loose if _is_image(entry) else stray).append(str(entry))
        elif images := _walk(entry, stray):
            examples += [(image, len(classes)) for image in images]
            classes.append(entry.name)
        elif complete:
            raise ValueError(f"The class folder {entry} holds no images; fill or remove it.")
    if not examples:
        raise _no_classes(root)
    report_skipped("file(s) that are not images", stray)
    report_skipped("image(s) outside any class folder", loose)
    return Split(examples, classes)


def _walk(folder: epath.Path, stray: list[str]) -> list[str]:
    """The images under `folder`; its other files are added to `stray`."""
    images = []
    for entry in _entries(folder):
        if _is_image(entry):  # By name first, which saves a look at the disk for each image.
            images.append(str(entry))
        elif entry.is_dir():
            images += _walk(entry, stray)
        else:
            stray.append(str(entry))
    return images


def _entries(folder: epath.Path) -> list[epath.Path]:
    entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    return [e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_FILES]


def _is_image(path: epath.Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def _subfolders(folder: epath.Path) -> list[epath.Path]:
    return [entry for entry in _entries(folder) if not _is_image(entry) and entry.is_dir()]
