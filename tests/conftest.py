import os
from pathlib import Path

import pytest

# Several host devices, for the placement tests; and a compile cache that is not the user's.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
os.environ.setdefault("GRAPHRT_CACHE", "off")

import graphrt.kernels  # noqa: E402, F401  Registers the ops.


@pytest.fixture(scope="session")
def corpus():
    """The folder of reference models."""
    if not os.environ.get("GRAPHRT_CORPUS"):
        pytest.skip("GRAPHRT_CORPUS is not set")
    return Path(os.environ["GRAPHRT_CORPUS"])
