"""Published models against onnxruntime. The first run downloads and exports them. The arguments are pytest's."""

import sys
from pathlib import Path

import pytest

raise SystemExit(pytest.main(["-q", "-s", str(Path(__file__).parent), *sys.argv[1:]]))
