"""The launch path, with the stand-ins of `pto run` in the place of the vendor's packages."""

import importlib.util
import logging
import sys

import pytest
import torch

import pto_inductor
from pto_inductor import compat
from pto_inductor.errors import DeviceError, LaunchError
from pto_inductor.language import load_module
from pto_inductor.language.kernels import JitKernel
from pto_inductor.targets import npu
from pto_inductor.targets.settings import Settings
from tests.language.support import HEADER, integers, kernel, kernel_source, module

KEYED = (
    "class Key:\n    Step = TilingKeyField(bits=1, values=[1, 10])\n\n@dataclass\nclass Sizes:\n    n: int"
)


@pytest.fixture
def stand_ins():
    with compat.stand_ins(Settings("sim")):
        yield sys.modules["torch_npu"].npu


@pytest.mark.skipif(importlib.util.find_spec("torch_npu") is not None, reason="torch_npu is installed")
def test_without_the_vendors_software_the_error_says_what_is_missing():
    with pytest.raises(DeviceError, match="torch_npu is not installed"):
        integers(kernel("pass", target="npu"))


def test_without_a_device_or_with_another_one(stand_ins, monkeypatch):
    monkeypatch.setattr(stand_ins, "get_device_name", lambda: "Ascend910B4")
    with pytest.raises(DeviceError, match="Ascend910B4, not an Ascend 950"):
        npu.require()
    monkeypatch.setattr(stand_ins, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "pypto_pro.language", None)
    with pytest.raises(DeviceError, match=r"pypto_pro cannot be imported.*finds no device"):
        npu.require()


def test_a_generated_module_goes_to_the_vendor_as_it_is(stand_ins):
    source = HEADER + kernel_source("out[0] = n + 1")
    with pto_inductor.explain() as report:
        assert integers(load_module(source, Settings("npu"), {"preload": 1}).kernel, 4)[0] == 5
    assert [(k.source, k.config, k.launches) for k in report.kernels] == [(source, {"preload": 1}, 1)]


def test_a_specialised_kernel_is_printed_and_gets_its_tiling_data(stand_ins):
    params = "out: pl.Tensor[[pl.DYNAMIC], pl.DT_INT64], sizes: Sizes"
    body = "out[out.shape[0] - 1] = sizes.n * Step"
    loaded = module(kernel_source(body, params, KEYED, options="tiling_key=Key"), "npu")
    out = torch.zeros(3, dtype=torch.int64, device="npu")
    loaded.kernel[None, 1, {"Step": 10}](out, loaded.Sizes(4))
    assert out.tolist() == [0, 0, 40]


def test_the_launch_uses_the_current_stream_unless_given_one(stand_ins, monkeypatch):
    device_kernel = npu.DeviceKernel(kernel("pass").parse())
    grids = []
    monkeypatch.setattr(JitKernel, "__getitem__", lambda self, grid: lambda *args: grids.append(grid))
    own = stand_ins.Stream()
    for stream in (None, own):
        device_kernel.run(stream, 7, (torch.zeros(1), 1, 0))
    assert grids == [(stand_ins.current_stream(), 7), (own, 7)]
    with pytest.raises(LaunchError, match="`out` is on meta"):
        device_kernel.run(None, 1, (torch.zeros(1, device="meta"), 1, 0))


def test_the_vendors_compiler_error_arrives_with_its_text_and_the_path(stand_ins, monkeypatch):
    def fail(self, grid):
        logging.error("stderr: %s", "kernel.cpp:3: static assertion failed")
        raise RuntimeError("Failed to compile kernel")

    device_kernel = npu.DeviceKernel(kernel("pass").parse())
    monkeypatch.setattr(JitKernel, "__getitem__", fail)
    with pytest.raises(DeviceError, match="static assertion failed") as caught:
        device_kernel.run(None, 1, (torch.zeros(1), 1, 0))
    assert str(device_kernel.path) in str(caught.value)
    assert "def kernel(" in device_kernel.path.read_text()


@pytest.mark.npu
def test_a_hand_written_kernel_on_a_device():
    out = torch.zeros(8, dtype=torch.int64, device="npu")
    kernel("out[0] = n + 1", target="auto")(out, 4)
    assert out[0].item() == 5
