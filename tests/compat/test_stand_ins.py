import sys

import pytest
import torch

from pto_inductor import RaceError, compat
from pto_inductor.targets.settings import Settings


def test_every_way_to_name_the_device_gives_the_cpu():
    with compat.stand_ins(Settings("sim")):
        x = torch.ones(2, device="npu:1")
        made = [
            x,
            x.to("npu"),
            x.to("npu:0", torch.half),
            x.npu(),
            torch.ones_like(x, device=torch.device("npu", 0)),
        ]
        made += [torch.nn.Linear(2, 2).to("npu").weight, torch.nn.Linear(2, 2, device="npu").npu().weight]
        assert {tensor.device.type for tensor in made} == {"cpu"}
        assert "Ascend950" in torch.npu.get_device_name()


def test_nothing_is_left_behind():
    before = {name: sys.modules.get(name) for name in ("pypto", "pypto_pro", "torch_npu")}
    had_npu = hasattr(torch, "npu")
    with compat.stand_ins(Settings("sim", chip="950PR_957x")):
        from pypto_pro.runtime.platform import get_platform_info

        assert (get_platform_info().cube_core_num, get_platform_info().vector_core_num) == (28, 56)
    assert {name: sys.modules.get(name) for name in before} == before
    assert hasattr(torch, "npu") == had_npu


def test_a_kernel_stores_an_nz_tensor_that_format_cast_reads_back():
    with compat.stand_ins(Settings("sim")):
        import pypto_pro.language as pl
        import torch_npu

        @pl.jit
        def square(x: pl.Tensor[[32, 32], pl.DT_FP16], out: pl.Tensor[[32, 32], pl.DT_FP16, pl.NZ]):
            with pl.section_cube():
                l1 = one(pl.DT_FP16, pl.MemorySpace.Mat, 0)
                left, right = (
                    one(pl.DT_FP16, pl.MemorySpace.Left, 1),
                    one(pl.DT_FP16, pl.MemorySpace.Right, 2),
                )
                acc = one(pl.DT_FP32, pl.MemorySpace.Acc, 3)
                pl.load(l1, x, [0, 0])
                pl.move(left, l1)
                pl.move(right, l1)
                pl.matmul(acc, left, right)
                pl.store(out, acc, [0, 0])

        def one(dtype, space, mutex_id):
            kind = pl.TileType(shape=[32, 32], dtype=dtype, target_memory=space)
            return pl.make_tile_group(type=kind, addrs=0, mutex_ids=[mutex_id]).current()

        x = torch.randint(-3, 4, (32, 32)).half()
        out = torch_npu.npu_format_cast(torch.zeros_like(x), 29)
        square(x, out)
        assert torch_npu.get_npu_format(out) == 29
        assert not torch.equal(out, x @ x)
        assert torch.equal(torch_npu.npu_format_cast(out, 2), x @ x)
        with pytest.raises(ValueError, match="fractals"):
            torch_npu.npu_format_cast(torch.zeros(3, 5), 29)


@pytest.mark.parametrize(("chip", "blocks"), [("950PR_958x", 32), ("950PR_957x", 28)])
def test_the_device_has_properties(chip, blocks):
    with compat.stand_ins(Settings("sim", chip=chip)):
        properties = torch.npu.get_device_properties(0)
        assert (properties.cube_core_num, properties.vector_core_num) == (blocks, 2 * blocks)
        assert properties.name == torch.npu.get_device_name()


def test_a_streams_limit_goes_before_the_devices():
    with compat.stand_ins(Settings("sim")):
        npu, stream = torch.npu, torch.npu.Stream()
        npu.set_device_limit(0, vector_num=20)
        npu.set_stream_limit(stream, cube_num=4)
        with npu.stream(stream):
            assert npu.get_stream_limit(npu.current_stream()) == {"cube_core_num": 4, "vector_core_num": 20}
        assert npu.get_stream_limit(npu.current_stream())["cube_core_num"] == 32
        npu.reset_stream_limit(stream)
        assert npu.get_stream_limit(stream) == npu.get_device_limit(0)


def counter():
    import pypto_pro.language as pl

    @pl.jit
    def count_blocks(step: pl.Tensor[[1], pl.DT_INT64], out: pl.Tensor[[64], pl.DT_INT64]):
        with pl.section_vector():
            out[pl.get_block_idx()] += step[0]

    return count_blocks


def test_a_launch_keeps_to_its_streams_limit():
    with compat.stand_ins(Settings("sim")):
        kernel, one, out = counter(), torch.tensor([1]), torch.zeros(64, dtype=torch.int64)
        with torch.npu.npugraph_ex.scope.limit_core_num(4, 6):
            kernel(one, out)
            assert out.sum() == 6
            with pytest.raises(RuntimeError, match="7 blocks, and its stream allows 6"):
                kernel[None, 7](one, out)
        kernel(one, out)
        assert out.sum() == 6 + 64


def test_a_graph_replays_launches_and_ops_on_new_values():
    with compat.stand_ins(Settings("sim")):
        kernel, step, out = counter(), torch.tensor([1]), torch.zeros(64, dtype=torch.int64)
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            assert torch.npu.is_current_stream_capturing()
            kernel[None, 2](step * 10, out)
            out[:3].add_(1)
            total = out.sum()
            with pytest.raises(RuntimeError, match="capture"):
                total.item()
        assert not out.any()
        graph.replay()
        step.fill_(5)
        graph.replay()
        assert out[:4].tolist() == [62, 62, 2, 0]
        assert total == 126


@pytest.mark.parametrize(("language", "arch"), [("later", "3510"), ("snapshot", "a5")])
def test_the_vendors_errors_and_architecture(language, arch, monkeypatch):
    monkeypatch.setenv("PTO_LANGUAGE", language)
    with compat.stand_ins(Settings("sim")):
        import pypto_pro.language as pl
        from pypto.pypto_impl import NpuArch
        from pypto_pro._errors import InvalidVal
        from pypto_pro.runtime.platform import get_platform_info
        from pypto_pro.runtime.sanitizer_replay import SanitizerReplayError

        assert issubclass(RaceError, SanitizerReplayError)
        assert str(get_platform_info().arch) == arch
        pl.jit(arch=get_platform_info().arch)
        with pytest.raises(InvalidVal, match="Ascend 950"):
            pl.jit(arch=NpuArch.DAV_9201)


def test_a_name_that_the_stand_in_lacks_says_so():
    with (
        compat.stand_ins(Settings("sim")),
        pytest.raises(AttributeError, match=r"lacks torch_npu\.npu_rms_norm"),
    ):
        sys.modules["torch_npu"].npu_rms_norm(torch.ones(2))


def test_a_module_that_the_stand_ins_lack_says_so():
    with compat.stand_ins(Settings("sim")), pytest.raises(ImportError, match="lacks torch_npu"):
        import torch_npu.profiler  # noqa: F401
