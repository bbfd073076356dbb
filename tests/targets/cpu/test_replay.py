"""Launches, recorded here and replayed by a program of their own: under the sanitizers, and on Arm."""

import ctypes
import shutil
import struct
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from pto_inductor.targets.cpu import toolchain
from pto_inductor.targets.cpu.launch import CompiledKernel
from tests.targets.cpu import narrow, programs, widening
from tests.targets.cpu.programs import BF16, F16, F32
from tests.targets.cpu.support import load


class Launch(NamedTuple):
    request: bytes
    before: list[bytes]
    after: list[bytes]
    dtypes: list[torch.dtype]


@pytest.fixture
def launches(monkeypatch):
    """By C++ source."""
    recorded, run = defaultdict(list), CompiledKernel.run

    def recording(self, blocks, args, settings):
        request, dtypes = self.request(blocks, args), [arg.dtype for arg in args if torch.is_tensor(arg)]
        places = list(struct.iter_unpack("=Qq", request[32 : 32 + 16 * len(dtypes)]))
        before = [ctypes.string_at(*place) for place in places]
        run(self, blocks, args, settings)
        recorded[self.source].append(
            Launch(request, before, [ctypes.string_at(*place) for place in places], dtypes)
        )

    monkeypatch.setattr(CompiledKernel, "run", recording)
    return recorded


def replay(launches, folder, compiler, runner=()):
    command = [*compiler, "-I", toolchain.RUNTIME]
    shared = [*toolchain.RUNTIME.glob("*.cpp"), Path(__file__).with_name("replay.cpp")]
    subprocess.run([*command, "-c", *shared], cwd=folder, check=True)
    assert launches
    for source, recorded in launches.items():
        (folder / "kernel.cpp").write_text(source)
        subprocess.run([*command, "kernel.cpp", *folder.glob("*.o"), "-o", "replay"], cwd=folder, check=True)
        parts = (part for launch in recorded for part in (launch.request, *launch.before))
        given = b"".join(struct.pack("=q", len(part)) + part for part in parts)
        result = subprocess.run([*runner, "./replay"], cwd=folder, input=given, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()[-4000:]
        output, start = bytearray(result.stdout), 0
        for launch in recorded:
            for after, dtype in zip(launch.after, launch.dtypes, strict=True):
                actual, expected = (
                    torch.frombuffer(x, dtype=dtype)
                    for x in (output[start : start + len(after)], bytearray(after))
                )
                torch.testing.assert_close(actual, expected, equal_nan=True)
                start += len(after)


def test_tails_and_strides_are_clean_under_the_sanitizers(launches, tmp_path):
    found = toolchain.find()
    if "clang" in found.version:
        pytest.skip("needs g++, which comes with its sanitizers")
    programs.check_tails_and_strides()
    programs.check_matmul(load(programs.matmul_source(BF16)), BF16)
    programs.check_matmul(load(programs.matmul_source(torch.int8)), torch.int8)
    widening.check("int4 to fp16")
    sanitizers = ("-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-DBF16_DOT_PRODUCTS=0")
    # The search for leaks needs ptrace, which containers often forbid.
    replay(
        launches,
        tmp_path,
        (*found.command, *found.flags, *sanitizers),
        ("env", "ASAN_OPTIONS=detect_leaks=0"),
    )


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_neon(launches, tmp_path):
    programs.check_tails_and_strides()
    programs.check_casts(F32, F16)
    programs.check_matmul(load(programs.matmul_source(BF16)), BF16)
    programs.check_matmul(load(programs.matmul_source(torch.int8)), torch.int8)
    widening.check("int8 to bf16")
    narrow.check_tile_conversions()
    arm = toolchain.Toolchain(("aarch64-linux-gnu-g++", "-static"), "g++", "NEON with bf16")
    replay(launches, tmp_path, (*arm.command, *arm.flags), ("qemu-aarch64",))
