"""Each file on which `make fuzz` once broke a parser. Now it is read, or refused with a GraphrtError."""

import warnings
from pathlib import Path

import pytest

from tools.fuzz.parsers import accepts

DATA = Path(__file__).parent / "data"


@pytest.mark.parametrize("path", sorted(DATA.glob("fuzz/*/*")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_finding_stays_fixed(path):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert accepts(path.parent.name, path) == path.name.startswith("read-")


@pytest.mark.parametrize(
    ("parser", "path"),
    [
        ("program", "version_1/model.grt"),
        ("checkpoint", "version_1/dtypes.safetensors"),
        ("paddle-legacy", "paddle/cond_while_legacy/model.pdmodel"),
        ("paddle-pir", "paddle/cond_while_pir/model.json"),
        ("recipe", "recipes/stored_text.json"),
        ("state-dict", "paddle/state_dict_pir/nested.pdparams"),
    ],
)
def test_the_fuzzer_gets_through_to_the_end_of_a_good_file(parser, path):
    assert accepts(parser, DATA / path)
