import gc
import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the expected generated kernels")


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # The workers fill the cores, and idle OpenMP threads spin. OpenMP reads these as it is loaded.
        os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Otherwise the collector keeps visiting all that was imported."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000, 10, 100)
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("first"))


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python each go through the whole heap several times before they exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("npu") and not (hasattr(torch, "npu") and torch.npu.is_available()):
        pytest.skip("needs an Ascend 950")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """One cache for the whole run, shared by its workers, unless the caller names one."""
    base = tmp_path_factory.getbasetemp()
    parallel = "PYTEST_XDIST_WORKER" in os.environ
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "PTO_CACHE_DIR", os.environ.get("PTO_CACHE_DIR", str((base.parent if parallel else base) / "pto"))
        )
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(base / "torch"))  # traces of earlier runs stay out
        patch.delenv("PTO_TARGET", raising=False)
        # Only for a log line, Dynamo flushes the processor's caches and times the guards of each graph.
        patch.setattr("torch._dynamo.guards.profile_guard_manager", lambda *args: 0.0, raising=False)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
