"""Reads the lines of a text file, which may be gzipped."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from gatework import storage
from gatework.config import Rule

LONGEST_TEXT = 2**24  # Characters, or five times War and Peace.
_FILES_AT_ONCE = 4 * storage.DOWNLOADS


def _is_encoding(name: Any) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, TypeError):
        return False
    return isinstance(name, str)


ENCODING = Rule(_is_encoding, "an encoding, such as utf-8, utf-16 or cp1252")


def plain_name(path: epath.Path) -> str:
    """The file's name in lower case, without ".gz"."""
    return path.name.lower().removesuffix(".gz")


def lines(
    path: epath.Path | None, encoding: str = "utf-8", longest: int = LONGEST_TEXT
) -> Iterator[str]:
    """Streams the lines of a file, or of stdin for None, each with its ending.

    A line ends at LF, CR LF or CR, and at none of the other characters that `splitlines` knows.
    """
    if path is None:
        yield from _decoded(sys.stdin.buffer, "The standard input", "utf-8", longest)
        return
    with storage.reading(path) as file:
        yield from _file_lines(file, str(path), encoding, longest)


def whole(path: epath.Path, encoding: str, longest: int = LONGEST_TEXT) -> str:
    """A file as one text, of at most `longest` characters."""
    return _joined(lines(path, encoding, longest), str(path), longest)


def whole_files(paths: Sequence[str], encoding: str) -> Iterator[str]:
    """Streams many small files, each as one text. Those in a bucket are downloaded together."""
    if not any(map(storage.is_remote, paths)):
        yield from (whole(epath.Path(path), encoding) for path in paths)
        return

    def read(path: str) -> str:
        file = io.BytesIO(storage.read_file(path))
        return _joined(_file_lines(file, path, encoding, LONGEST_TEXT), path, LONGEST_TEXT)

    for start in range(0, len(paths), _FILES_AT_ONCE):
        yield from storage.map_reads(read, paths[start : start + _FILES_AT_ONCE], remote=True)


def sentences(path: epath.Path | None, encoding: str) -> Iterator[str]:
    """Streams `lines` without their endings, where each must line up with another file's.

    Published corpora hold stray CRs, so a CR alone ends a line only if it ends the first.
    """
    start, ends_at_cr = [], None
    for line in lines(path, encoding):
        ends_at_cr = line.endswith("\r") if ends_at_cr is None else ends_at_cr
        start.append(line.rstrip("\r\n"))
        if ends_at_cr or not line.endswith("\r"):
            yield " ".join(start)
            start = []
    if start:
        yield " ".join(start)


def named(files: Sequence[str]) -> list[epath.Path | None]:
    """The paths on a command line, with None for stdin, which "-" or no name at all stands for."""
    if absent := [name for name in files if name != "-" and not epath.Path(name).exists()]:
        raise ValueError(f"{absent[0]} does not exist; name files, or send the text to stdin.")
    return [None if name == "-" else epath.Path(name) for name in files or ["-"]]


def _file_lines(file: Any, name: str, encoding: str, longest: int) -> Iterator[str]:
    binary = gzip.GzipFile(fileobj=file) if name.lower().endswith(".gz") else file
    return _decoded(binary, name, encoding, longest)


def _joined(parts: Iterable[str], name: str, longest: int) -> str:
    text = io.StringIO(newline="")
    for part in parts:
        text.write(part)
        if text.tell() > longest:
            raise ValueError(f"{name} is longer than {longest:,} characters; split it.")
    return text.getvalue()


def _decoded(binary: Any, name: str, encoding: str, longest: int) -> Iterator[str]:
    # Windows programs start UTF-8 with a byte-order mark.
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    text = io.TextIOWrapper(binary, codec, newline="")
    try:
        for number, line in enumerate(iter(lambda: text.readline(longest + 1), ""), 1):
            if len(line) > longest:
                raise ValueError(
                    f"{name}, line {number} is longer than {longest:,} characters; split it."
                )
            if number == 1 and "\0" in line:  # UTF-16 without a byte-order mark is valid UTF-8.
                raise UnicodeError("its first line holds NUL characters")
            yield line
    except UnicodeError as error:
        cause = (
            repr(error.object[error.start : error.end])
            if isinstance(error, UnicodeDecodeError)
            else error
        )
        raise ValueError(
            f"{name} is not {encoding} text ({cause}). Save it as UTF-8, or name its encoding: "
            "--config.data.encoding=cp1252 or utf-16 suits most files from Windows."
        ) from None
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{name} is not a whole gzip file ({error}); fetch it again.") from None
    finally:
        if not text.closed:
            text.detach()  # Its finaliser would close stdin.
