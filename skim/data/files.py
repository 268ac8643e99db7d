"""Reads a user's own files: labelled ones for training, and any for prediction."""

from collections.abc import Iterator, Sequence

from etils import epath

from gatework.data import folders, listing, records, sources, textfiles
from skim.data.source import HINT, Columns, Example, Splits

FOLDERS = folders.Folders("text", (".txt", ".txt.gz"))
_MAX_ROWS, _MAX_CHARACTERS = 5_000_000, 2 * 10**9


def read_labelled(root: epath.Path, columns: Columns) -> Splits:
    """Reads a file of records, a folder of them named after their splits, or class folders."""
    if not root.is_dir():
        return {"train": read_table(root, columns)}
    tables = [entry for entry in folders.entries(root) if records.is_table(entry)]
    named: dict[str, epath.Path] = {}
    for table in tables:
        name = sources.split_name(table.name.partition(".")[0])
        if name and named.setdefault(name, table) != table:
            raise ValueError(f"{named[name]} and {table} are the same split; remove one.")
    if named:
        others = [table.name for table in tables if table not in named.values()]
        sources.report_skipped(f"file(s) in {root} that are not named train, val or test", others)
        return {name: _read_split(name, table, columns) for name, table in named.items()}
    folder = listing.list_folder(root)
    if tables and not FOLDERS.any_in_subfolders(folder):
        if len(tables) > 1:
            raise ValueError(
                f"{root} holds {', '.join(table.name for table in tables[:10])}; give one of them "
                "as data.path, or name them train, val and test."
            )
        return {"train": read_table(tables[0], columns)}
    return {name: _read_texts(found, columns) for name, found in FOLDERS.read(folder).items()}


def _read_texts(found: folders.Labelled, columns: Columns) -> list[Example]:
    paths = [file.path for file in found.files]
    texts = textfiles.whole_files(paths, columns.encoding)
    return [
        Example(text, found.classes[label], path)
        for text, label, path in zip(texts, found.labels, paths, strict=True)
    ]


def read_table(path: epath.Path, columns: Columns, *, labelled: bool = True) -> list[Example]:
    """The examples in a CSV, TSV or JSONL file."""
    if not records.is_table(path):
        raise ValueError(
            f"Cannot read examples from {path}; use a .csv, .tsv or .jsonl file, a folder or "
            "tfds:NAME. Save a workbook as CSV, and unpack an archive."
        )
    required = [*columns.texts, *([columns.label] if labelled else [])]
    examples, characters = [], 0
    for line, record in records.read(path, required, columns.encoding, HINT):
        place = f"{path.name} line {line}"
        if isinstance(record.get(records.find_column(record, columns.label) or ""), list | dict):
            raise ValueError(f"{place} has several labels; a text may have only one.")
        examples.append(
            Example(columns.text_of(record), records.cell(record, columns.label), place)
        )
        characters += len(examples[-1].text)
        if len(examples) > _MAX_ROWS or characters > _MAX_CHARACTERS:
            raise ValueError(
                f"{path} has over {_MAX_ROWS:,} rows or {_MAX_CHARACTERS:,} characters, and "
                "training holds them in memory; use a part of it."
            )
    return examples


def _read_split(name: str, path: epath.Path, columns: Columns) -> list[Example]:
    # A competition's test file has no labels. That should not keep the others from being used.
    return read_table(path, columns, labelled=name != "test")


def read_inputs(files: Sequence[str], columns: Columns) -> Iterator[records.Record]:
    """Streams a record for each row of a table, each line of a file, and each file in a folder.

    Without `files`, and for "-", it reads the lines of stdin.
    """
    for path in textfiles.named(files):
        if path and path.is_dir():
            paths = FOLDERS.find([str(path)])
            texts = textfiles.whole_files(paths, columns.encoding)
            for file, text in zip(paths, texts, strict=True):
                yield {"file": file, columns.texts[0]: text}
        elif path and records.is_table(path):
            rows = records.read(path, columns.texts, columns.encoding, HINT)
            yield from (record for _, record in rows)
        else:
            for line in textfiles.lines(path, columns.encoding):
                yield {columns.texts[0]: line.rstrip("\r\n")}
