"""Other instruction sets, other compilers, and compilers that do not work."""

import dataclasses
import platform
import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch

from pto_inductor.targets import cpu
from pto_inductor.targets.cpu import peak, toolchain
from pto_inductor.targets.settings import BuildFailed, CompilerMissing
from tests.targets.cpu import narrow, programs
from tests.targets.cpu.programs import BF16, F16, F32
from tests.targets.cpu.support import load

NATIVE = torch.backends.cpu.get_cpu_capability()


@pytest.mark.parametrize(("capability", "name"), [("AVX2", "AVX2"), ("DEFAULT", "portable")])
def test_narrower_instruction_sets(monkeypatch, capability, name):
    if platform.machine() != "x86_64" or NATIVE in (capability, "DEFAULT"):
        pytest.skip("the processor has no wider set to switch off")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert cpu.describe()["instruction set"] == name
    programs.check_tails_and_strides()
    programs.check_tile_ops(BF16)
    programs.check_casts(F32, F16)
    narrow.check_widening_loads_and_packing_stores()
    programs.check_matmul(load(programs.matmul_source(torch.int8)), torch.int8)


def test_the_path_for_bf16_dot_products(monkeypatch):
    """With plain arithmetic in the place of the instruction."""
    monkeypatch.setenv("CXX", f"{toolchain.find().command[0]} -UBF16_DOT_PRODUCTS -DBF16_DOT_PRODUCTS=0")
    programs.check_bf16_products()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_the_widest_instructions_build_on_any_x86(tmp_path):
    widest = dataclasses.replace(toolchain.find(), instruction_set="AVX512 with bf16")
    command = [*widest.command, *widest.flags, "-c", toolchain.RUNTIME / "gemm.cpp", "-save-temps"]
    subprocess.run([each for each in command if each != "-pipe"], cwd=tmp_path, check=True)
    assert {"vdpbf16ps", "vpdpwssd"} <= set((tmp_path / "gemm.s").read_text().split())


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    assert "clang" in cpu.describe()["compiler"]
    programs.check_tails_and_strides()


def fake_compiler(monkeypatch, folder, script):
    path = folder / "my compiler"
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo fake\n{script}\n')
    path.chmod(0o700)
    monkeypatch.setenv("CXX", str(path))
    monkeypatch.setenv("PTO_CACHE_DIR", str(folder / "cache"))


def compile_something():
    cpu.compile_kernel(load(programs.matmul_source(F32)).parse())


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(CompilerMissing, match=r"no C\+\+ compiler\. Install g\+\+"):
        compile_something()


@pytest.mark.parametrize("chosen", ["/nowhere/g++", "g++ 'unclosed"])
def test_a_wrong_cxx_is_named(monkeypatch, chosen):
    monkeypatch.setenv("CXX", chosen)
    with pytest.raises(CompilerMissing, match="CXX="):
        compile_something()


def test_a_failing_compiler_is_quoted(monkeypatch, tmp_path):
    fake_compiler(monkeypatch, tmp_path, "echo out of order; exit 3")
    with pytest.raises(CompilerMissing, match="status 3:\nout of order"):
        compile_something()


@pytest.mark.parametrize("strict", [False, True])
def test_cpp_of_ours_that_does_not_build_is_not_blamed_on_the_compiler(monkeypatch, strict):
    build, builds = toolchain.Toolchain.load_alone, []

    def broken(self, source):
        builds.append(source)
        return build(self, "int x = a_mistake;")

    def function(x):
        return (x * (7.5 + strict)).exp().softmax(-1)

    monkeypatch.setattr(toolchain.Toolchain, "load_alone", broken)
    compiled = torch.compile(function, backend="pto", options={"strict": strict, "preload": 0})
    with pytest.raises(BuildFailed) if strict else pytest.warns(RuntimeWarning) as caught:
        for x in torch.rand(2, 8, 8):
            torch.testing.assert_close(compiled(x), function(x))
    text = str(caught.value if strict else caught.pop(RuntimeWarning).message)
    assert "a_mistake" in text and "Install" not in text and len(builds) == 1


def test_a_hanging_compiler_is_stopped_with_its_children(monkeypatch, tmp_path):
    fake_compiler(monkeypatch, tmp_path, f"(sleep 1.5; touch '{tmp_path}/survived') & sleep 60")
    toolchain.find()
    monkeypatch.setattr(toolchain, "BUILD_SECONDS", 0.2)
    with pytest.raises(CompilerMissing, match="did not finish"):
        compile_something()
    time.sleep(1.6)
    assert not (tmp_path / "survived").exists()


def test_another_instruction_set_never_loads_this_ones_library(monkeypatch, tmp_path):
    monkeypatch.setenv("PTO_CACHE_DIR", str(tmp_path / "缓存 folder"))
    native = toolchain.find()
    other = toolchain.Toolchain(native.command, native.version, "another")
    first, second = (each.load_alone('extern "C" int x;') for each in (native, other))
    assert first._name != second._name
    assert "缓存 folder" in first._name


def test_the_peak_is_the_work_of_all_threads_in_the_fastest_round(monkeypatch):
    lanes, sums = {"AVX512": (16, 24), "AVX2": (8, 12)}.get(NATIVE, (4, 12))
    work = 2 * lanes * sums * 200_000 * torch.get_num_threads()
    monkeypatch.setattr(peak, "time", SimpleNamespace(perf_counter=iter([0, 4, 10, 12, 20, 23]).__next__))
    assert peak.peak_flops(rounds=3) == work / 2
