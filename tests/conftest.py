import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the expected generated kernels")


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
        if parallel:  # the workers already fill the cores, and idle OpenMP threads spin
            patch.setenv("OMP_WAIT_POLICY", "passive")
            torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
