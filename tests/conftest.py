import os
import sys
from pathlib import Path

import numpy as np
import pytest

from graphrt.passes import pipeline

# Several host devices, for the placement tests; and a compile cache that is not the user's.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=2"
os.environ.setdefault("GRAPHRT_CACHE", "off")


def pytest_itemcollected(item):
    if "corpus" in item.fixturenames:
        item.add_marker("corpus")
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        item.add_marker(pytest.mark.skip(reason="It tests what only POSIX has, such as forks, modes and links"))


@pytest.fixture(autouse=True)
def shared_numbers_start_afresh():
    """Else the data that a test draws from a helper would depend on which tests its process ran before."""
    if graphs := sys.modules.get("tests.convert.onnx.graphs"):
        graphs._rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def every_pass_is_verified(monkeypatch):
    run = pipeline.Pass.run
    monkeypatch.setattr(pipeline.Pass, "run", lambda item, g: run(item, g) or pipeline.verifying(item, g))


@pytest.fixture(scope="session")
def corpus():
    """The folder of reference models."""
    if not os.environ.get("GRAPHRT_CORPUS"):
        pytest.skip("GRAPHRT_CORPUS is not set")
    return Path(os.environ["GRAPHRT_CORPUS"])


@pytest.fixture
def registries():
    """Forget the ops, kernels, devices and lowerings that a test registers."""
    from graphrt.convert.custom import USER_FORMS, USER_LOWERINGS
    from graphrt.ir.schema import SIGNATURES, every_signature
    from graphrt.kernels.table import KERNELS, _changed
    from graphrt.runtime.devices import REGISTERED

    every_signature()
    saved = [(registry, dict(registry)) for registry in (USER_FORMS, USER_LOWERINGS, SIGNATURES, KERNELS, REGISTERED)]
    yield
    for registry, content in saved:
        registry.clear()
        registry.update(content)
    _changed()


@pytest.fixture
def compiles(monkeypatch):
    """A list that gains an item whenever XLA compiles a segment. The test starts without any plan."""
    import jax

    from graphrt.runtime import lru, plan

    seen, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(plan, "_plans", lru.LRU(plan.PLANS))
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *a, **k: seen.append(1) or compile_(*a, **k))
    return seen
