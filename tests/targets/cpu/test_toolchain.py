"""Other instruction sets, other compilers, and compilers that do not work."""

import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from pto_inductor.targets import cpu
from pto_inductor.targets.cpu import peak, toolchain
from pto_inductor.targets.settings import CompilerMissing
from tests.targets.cpu import programs
from tests.targets.cpu.programs import F16, F32
from tests.targets.cpu.support import load
from tests.templates import running, samples

ROOT = Path(__file__).parents[3]
NATIVE = torch.backends.cpu.get_cpu_capability()


def check_tails_and_strides():
    programs.check_matmul(load(programs.matmul_source(F16)), F16)
    source = running.source_for(
        samples.masked_attention(70, 90, F32), for_chip=False, tile={"m": 128, "n": 64}
    )
    for lengths in ((1, 1), (131, 90)):
        running.check(running.launchers(source)[1], samples.masked_attention(*lengths, F32))


@pytest.mark.parametrize(("capability", "name"), [("AVX2", "AVX2"), ("DEFAULT", "portable")])
def test_narrower_instruction_sets(monkeypatch, capability, name):
    if platform.machine() != "x86_64" or NATIVE in (capability, "DEFAULT"):
        pytest.skip("the processor has no wider set to switch off")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert cpu.describe()["instruction set"] == name
    check_tails_and_strides()
    programs.check_tile_ops(F16)
    programs.check_casts(F32, F16)


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    assert "clang" in cpu.describe()["compiler"]
    check_tails_and_strides()


def test_clean_under_the_address_and_undefined_behaviour_sanitizers():
    compiler = shutil.which("g++")
    asked = [f"-print-file-name={name}.so" for name in ("libasan", "libstdc++")]
    libraries = [subprocess.check_output([compiler, flag], text=True).strip() for flag in asked if compiler]
    if not libraries or not all(map(os.path.isabs, libraries)):
        pytest.skip("needs g++ with its sanitizers")
    environment = os.environ | {
        "CXX": "g++ -fsanitize=address,undefined -fno-sanitize-recover=all -Og",
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python's own
    }
    script = "from tests.targets.cpu.test_toolchain import *; check_tails_and_strides()"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]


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


def test_the_peak_is_a_plausible_rate():
    assert 1e8 < peak.peak_flops(rounds=3) < 1e15
