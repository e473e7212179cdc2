"""Programs and files written against a release must keep working, so these lists may only grow.

After adding a name, or an argument with a default, run `python -m tools.reference --snapshot` and check that the
difference removes nothing and changes no default.
"""

from pathlib import Path

from tools import reference

DATA = Path(__file__).parent / "data"


def test_the_public_api():
    assert list(reference.public_api()) == (DATA / "public_api.txt").read_text().splitlines()


def test_the_op_signatures():
    assert reference.op_signatures() == (DATA / "op_signatures.txt").read_text().splitlines()


def test_the_catalogue_lists_the_ops_that_exist():
    assert reference.catalogue() == (reference.ROOT / "graphrt" / "ir" / "catalogue.py").read_text()
    assert reference.onnx_catalogue() == (reference.ROOT / "graphrt/convert/onnx/catalogue.py").read_text()


def test_the_manual_lists_the_ops_that_exist():
    assert reference.ops_page() == (reference.ROOT / "docs" / "ops.md").read_text()
