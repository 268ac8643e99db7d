"""The docs' examples of the model run as written."""

import re

import pytest
from helpers import ROOT


@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("README.md", "trace"),
        ("docs/vmoe.md", "out"),
        ("docs/skim.md", "gradient"),
        ("docs/convs2s.md", "found"),
    ],
)
def test_python_examples(page, result):
    names = {"__name__": __name__}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(example, names)
    assert result in names
