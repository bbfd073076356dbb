"""Finds the C++ compiler, and builds the runtime and the kernels with it."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pto_inductor import cache
from pto_inductor.targets.cpu import processor
from pto_inductor.targets.settings import BuildFailed, CompilerMissing

RUNTIME = Path(__file__).with_name("runtime")
BUILD_SECONDS = 300

_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mbmi2")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
# Any other processor gets its compiler's baseline: NEON on Arm.
_INSTRUCTION_SETS = {
    "AVX2": _AVX2,
    "AVX512": _AVX512,
    "AVX512 with VNNI": (*_AVX512, "-DINT_DOT_PRODUCTS"),
    "AVX512 with bf16": (*_AVX512, "-DINT_DOT_PRODUCTS", "-DBF16_DOT_PRODUCTS"),
    "NEON with sdot": ("-DINT_DOT_PRODUCTS",),
    "NEON with bf16": ("-DINT_DOT_PRODUCTS", "-DBF16_DOT_PRODUCTS"),
}
_FLAGS = (
    *("-std=c++17", "-O2", "-fPIC", "-pipe", "-w", "-fvisibility=hidden"),
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
)
# Passes of g++ that take a third of a build and gain nothing here.
_SLOW_PASSES = (
    "tree-pre code-hoisting tree-vrp tree-dominator-opts tree-reassoc tree-vectorize thread-jumps gcse "
    "rerun-cse-after-loop cse-follow-jumps crossjumping inline-functions schedule-insns2"
)
# The first two interleave a register's strips, whose long chains would otherwise run one after the other.
_GCC_FLAGS = ("-fschedule-insns", "-fsched-pressure", *(f"-fno-{name}" for name in _SLOW_PASSES.split()))
_RUNTIME_FILES = ("gemm.cpp", "launch.cpp", "narrow.cpp", "pack.cpp", "script.cpp")
_TRIVIAL = "#include <optional>\nint f() { return std::optional(1).value(); }\n"
_INSTALL = (
    "Install g++ or clang++ (`apt install g++`, `dnf install gcc-c++`), or set CXX to a C++17 compiler."
)


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    version: str
    instruction_set: str

    @property
    def flags(self) -> tuple[str, ...]:
        tuning = () if "clang" in self.version else _GCC_FLAGS
        return (*_FLAGS, *tuning, *_INSTRUCTION_SETS.get(self.instruction_set, ()))

    def load(self, source: str) -> tuple[ctypes.CDLL, ctypes.CDLL]:
        """The library built from `source`, and the runtime. On a first call they are built side by side."""
        with ThreadPoolExecutor(1) as pool:
            runtime = pool.submit(self.runtime)
            return self.load_alone(source), runtime.result()

    def runtime(self) -> ctypes.CDLL:
        if self not in _runtimes:
            _runtimes[self] = self._library({name: (RUNTIME / name).read_text() for name in _RUNTIME_FILES})
        return _runtimes[self]

    def load_alone(self, source: str) -> ctypes.CDLL:
        return self._library({"kernel.cpp": source})

    def _build(self, names: list[str], folder: Path) -> bytes:
        program, *chosen = self.command  # the user's flags come last, and so win
        _run([(program, *self.flags, *chosen, "-I", str(RUNTIME), "-c", name) for name in names], folder)
        objects = [str(Path(name).with_suffix(".o")) for name in names]
        _run([(*self.command, "-shared", *objects, "-o", "library.so")], folder)
        return (folder / "library.so").read_bytes()

    def _library(self, files: dict[str, str]) -> ctypes.CDLL:
        def build(folder: Path) -> bytes:
            for name, text in files.items():
                (folder / name).write_text(text)
            try:
                return self._build(list(files), folder)
            except CompilerMissing as failure:
                # A compiler that builds a trivial program is not to blame.
                (folder / "trivial.cpp").write_text(_TRIVIAL)
                self._build(["trivial.cpp"], folder)
                text = str(failure).removesuffix(_INSTALL).strip()
                raise BuildFailed(f"C++ that pto_inductor wrote does not build. {text}") from None

        key = cache.digest(
            repr((self, self.flags, files)), platform.machine(), *platform.libc_ver(), _headers()
        )
        path = cache.library(key, build)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            advice = "Set PTO_CACHE_DIR to a folder from which libraries can be loaded."
            raise CompilerMissing(f"A built kernel cannot be loaded: {error}. {advice}") from None


_runtimes: dict[Toolchain, ctypes.CDLL] = {}


def find() -> Toolchain:
    """`CXX`, else g++, else clang++, for the widest instructions that torch uses."""
    return _find(os.environ.get("CXX", ""), os.environ.get("PATH", ""), processor.instruction_set())


@functools.cache
def _find(chosen: str, path: str, instruction_set: str) -> Toolchain:
    if sys.platform == "win32":
        raise CompilerMissing("The cpu target does not build on Windows. Use WSL.")
    try:
        words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    except ValueError as error:
        raise CompilerMissing(f"CXX={chosen} is not a command: {error}. {_INSTALL}") from None
    for program, *arguments in [words] if words else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(program, path=path):
            command = (os.path.abspath(found), *arguments)
            version = _run([(*command, "--version")], None).partition("\n")[0]
            return Toolchain(command, version, instruction_set)
    raise CompilerMissing(f"There is no C++ compiler{f' at CXX={chosen}' if words else ''}. {_INSTALL}")


@functools.cache
def _headers() -> str:
    return cache.digest(*(path.read_text() for path in sorted(RUNTIME.glob("*.h"))))


def _run(commands: Sequence[Sequence[str]], folder: Path | None) -> str:
    """Runs the commands side by side, and returns what the last one printed."""
    output = ""
    with ExitStack() as stack:
        for process in [_start(stack, command, folder) for command in commands]:
            name = Path(commands[0][0]).name
            try:
                output = process.communicate(timeout=BUILD_SECONDS)[0]
            except subprocess.TimeoutExpired:
                raise CompilerMissing(f"{name} did not finish in {BUILD_SECONDS} s. {_INSTALL}") from None
            if process.returncode and os.strerror(errno.ENOSPC) in output:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if process.returncode:
                raise CompilerMissing(
                    f"{name} failed with status {process.returncode}:\n{output[:2000].strip()}\n{_INSTALL}"
                )
    return output


def _start(stack: ExitStack, command: Sequence[str], folder: Path | None) -> subprocess.Popen[str]:
    """The process and its children are killed if they are still running when `stack` closes."""
    try:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        raise CompilerMissing(f"{command[0]} cannot be started: {error.strerror}. {_INSTALL}") from None

    def stop() -> None:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)

    stack.enter_context(process)
    stack.callback(stop)
    return process
