"""Fetches a published dataset, once, and checks it."""

import hashlib
import http.client
import io
import logging
import os
import posixpath
import shutil
import tarfile
import urllib.request
import zipfile
from collections.abc import Iterator

from etils import epath
from tqdm import tqdm

from gatework.config import suggest
from gatework.data import catalogue
from gatework.storage import make_folder, replace_file

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30


def fetch(name: str, folder: epath.Path) -> None:
    """Makes sure that `folder` holds the dataset. A file that is there already is not fetched."""
    if name not in catalogue.DATASETS:
        known = catalogue.DATASETS
        raise ValueError(f"download:{name} is not one of {', '.join(known)}.{suggest(name, known)}")
    for file in catalogue.DATASETS[name]:
        path = folder / file.name
        parts = [folder / posixpath.basename(member) for member in file.members]
        if parts and all(part.exists() for part in parts):
            continue
        if path.exists():
            contents = _checked(path.read_bytes(), file, f"{path}; delete or replace it")
        else:
            contents = _downloaded(file, name, folder)
        make_folder(folder)
        if parts:
            for part, member in zip(parts, _members(contents, file), strict=True):
                replace_file(part, member)
        elif not path.exists():
            replace_file(path, contents)


def _downloaded(file: catalogue.File, name: str, folder: epath.Path) -> bytes:
    mirror = os.environ.get("GATEWORK_MIRROR")
    url = f"{mirror.rstrip('/')}/{name}/{file.name}" if mirror else file.url
    absent = [each for each in catalogue.DATASETS[name] if not (folder / each.name).exists()]
    by_hand = f"Put these in {folder}: " + "; ".join(f"{f.name} from {f.url}" for f in absent)
    log.info("Downloading %s.", url)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            size = int(response.headers.get("Content-Length", 0))
            with tqdm.wrapattr(io.BytesIO(), "write", size, desc=file.name) as received:
                shutil.copyfileobj(response, received)
                return _checked(received.getvalue(), file, f"what {url} sent. {by_hand}")
    except (OSError, http.client.HTTPException) as error:
        raise ValueError(f"Cannot download {url} ({error}). {by_hand}") from None


def _checked(contents: bytes, file: catalogue.File, where: str) -> bytes:
    if hashlib.sha256(contents).hexdigest() != file.sha256:
        raise ValueError(f"The checksum of {file.name} does not match {where}")
    return contents


def _members(contents: bytes, file: catalogue.File) -> Iterator[bytes]:
    if file.name.endswith(".zip"):
        yield from map(zipfile.ZipFile(io.BytesIO(contents)).read, file.members)
        return
    with tarfile.open(fileobj=io.BytesIO(contents)) as archive:
        for name in file.members:
            member = archive.extractfile(name)
            assert member is not None
            yield member.read()
