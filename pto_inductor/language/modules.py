"""Our language under the vendor's module names, and modules of kernel source that import it so."""

from __future__ import annotations

import builtins
import importlib.util
import io
import linecache
from dataclasses import dataclass
from enum import Enum
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from pto_inductor import cache, chip
from pto_inductor.errors import KernelError, KernelWarning, LimitError, Span
from pto_inductor.ir import revisions
from pto_inductor.language import api, missing
from pto_inductor.language.dispatch import Home
from pto_inductor.language.kernels import make_jit
from pto_inductor.language.tiling import TilingKeyField
from pto_inductor.targets.settings import Settings

MAX_SOURCE_CHARACTERS = 2_000_000


# The vendor has a class for each code of error. All are KernelError here, so that scripts catch ours.
_ERRORS = """
    PyptoProError InvalidType InvalidVal InvalidOperation InvalidShape InvalidTile InvalidFormat OutOfRange
    InvalidArgument RuntimeFailure NameNotFound NotSupported KeyNotFound BadFd DynamicShapeUnsupported
    CommonExternal CommonInner PassInner CodegenInner
"""
_INTERNALS = """
    pypto_pro.ir pypto_pro._errors.span_source pypto_pro.language.parser._span_tracker.SpanTracker
    pypto_pro.runtime.pipeline.transform_pipeline pypto_pro.runtime.pipeline._transformer.transform_pipeline
    pypto_pro.runtime.pipeline._analyzer.probe_kernel_facts
"""
_WARNINGS = "PyptoProWarning CapacityUnknown CheckSkipped MutexMismatch"


class NpuArch(Enum):
    DAV_3510 = "3510"
    DAV_9201 = "9201"
    DAV_UNKNOWN = "unknown"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class PlatformInfo:
    soc_version: str
    core_num: int
    cube_core_num: int
    vector_core_num: int
    arch: NpuArch | str


def vendor_modules(home: Home) -> dict[str, ModuleType]:
    """`pypto_pro` and its submodules by name. Their kernels run where `home` says."""
    jit = make_jit(home)

    def get_platform_info(force_refresh: bool = False) -> Any:
        settings = home.settings()
        if settings.target == "npu":
            from pto_inductor.targets import npu

            return npu.platform_info()
        blocks = chip.CHIPS[settings.chip].blocks
        arch: Any = NpuArch.DAV_3510 if revisions.chosen().has(revisions.ARCH_ENUM) else "a5"
        return PlatformInfo("DAV_3510", blocks, blocks, blocks * chip.VECTOR_CORES_PER_BLOCK, arch)

    errors = dict.fromkeys(("ParserError", "ParserSyntaxError", "ParserTypeError"), KernelError)
    contents: dict[str, dict[str, Any]] = {
        "pypto_pro._errors": dict.fromkeys(_ERRORS.split(), KernelError)
        | dict.fromkeys(_WARNINGS.split(), KernelWarning),
        "pypto_pro.language": {
            **api.NAMES,
            "jit": jit,
            "__all__": [*api.NAMES, "jit"],
            "__getattr__": missing.attribute_of_pl,
        },
        "pypto_pro.language.distribute": {"__getattr__": missing.attribute_of_distribute},
        "pypto_pro.runtime.sanitizer_replay": {"SanitizerReplayError": KernelError},
        "pypto_pro.language.parser.diagnostics": errors,
        "pypto_pro.language.parser.diagnostics._exceptions": errors,
        "pypto_pro.runtime": {"jit": jit, "make_list_tensor_desc": api.NAMES["make_list_tensor_desc"]},
        "pypto_pro.runtime.pipeline": vars(api.NAMES["pipeline"]),
        "pypto_pro.runtime.platform": {"get_platform_info": get_platform_info, "NpuArch": NpuArch},
        "pypto_pro.runtime.tilingkey": {"TilingKeyField": TilingKeyField},
    }
    for spelling in _INTERNALS.split():
        module, _, name = spelling.rpartition(".")
        contents[module] = {**contents.get(module, {}), name: missing.Internal(spelling)}
    return package_tree(contents)


def package_tree(contents: dict[str, dict[str, Any]]) -> dict[str, ModuleType]:
    """Modules with the given contents, and the packages above them."""
    modules: dict[str, ModuleType] = {}

    def module(name: str) -> ModuleType:
        if name not in modules:
            modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(module(parent), child, modules[name])
        return modules[name]

    for name, members in contents.items():
        vars(module(name)).update({key: value for key, value in members.items() if key not in _IDENTITY})
    return modules


_IDENTITY = ("__name__", "__package__", "__loader__", "__spec__")


def load_module(
    source: str, settings: Settings, config: dict[str, Any] | None = None, *, reroute: bool = True
) -> ModuleType:
    """Runs a module that imports `pypto_pro`. Its kernels run under `settings`, and report `config`."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise LimitError(f"a kernel's module has at most {MAX_SOURCE_CHARACTERS:,} characters")
    path = str(cache.store_text(source))
    # Kept in memory, so that clearing the cache does not take the source from under a running process.
    linecache.cache[path] = len(source), None, io.StringIO(source, newline=None).readlines(), path
    stand_ins = vendor_modules(Home(lambda: settings, config or {}, standalone=True, reroute=reroute))

    def import_module(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if name in stand_ins and not level:
            return stand_ins[name if fromlist else "pypto_pro"]
        return builtins.__import__(name, globals, locals, fromlist, level)

    try:
        code = compile(source, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        raise KernelError(f"this is not Python: {error.msg}", Span(path, error.lineno or 1)) from None
    # `dataclass` looks a class's module up by name, so the name is that of one that exists.
    module = ModuleType(__name__)
    vars(module).update(__file__=path, __builtins__={**vars(builtins), "__import__": import_module})
    exec(code, vars(module))
    return module
