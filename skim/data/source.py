"""What every reader of labelled text returns, and the options that they share."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gatework.data import records


class Example(NamedTuple):
    """A text, its label (empty if it has none), and where it was found."""

    text: str
    label: str
    place: str


Splits = dict[str, list[Example]]  # By "train", "val" and "test". Data without splits is "train".


class Columns(NamedTuple):
    """How to read a file of records."""

    texts: tuple[str, ...]
    label: str
    encoding: str

    def text_of(self, record: Mapping[str, Any]) -> str:
        """The record's text columns, joined."""
        return "\n".join(filter(None, (records.cell(record, column) for column in self.texts)))


HINT = "Name the right ones with --config.data.text_columns=A,B and --config.data.label_column=C."
