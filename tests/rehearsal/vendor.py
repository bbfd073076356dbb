"""`torch_npu` and `pypto_pro` for the rehearsal device. Kernels run on `sim`, through their bare addresses.

Where the two revisions of PyPTO differ, a launch is held to the stricter: it fails above the stream's budget.
"""

import contextlib
import functools
import logging
import sys
import threading
from types import SimpleNamespace

import torch

from pto_inductor import report
from pto_inductor.compat import npu_modules
from pto_inductor.ir.types import Side
from pto_inductor.language.dispatch import Home
from pto_inductor.language.modules import package_tree, vendor_modules
from pto_inductor.targets.settings import Settings
from tests.rehearsal import device, vendor_ops  # noqa: F401
from tests.rehearsal.device import Capture, tally


class Machine:
    """What a test may change. `reset` gives an Ascend 950PR whose compiler works."""

    def reset(self):
        self.name, self.cube_cores = "Ascend950PR_9589", 32
        self.refuses = lambda kernel_name: False
        self._kernels = [], []  # that have run on each device

    def ran(self, index, kernel):
        self._kernels[index].append(functools.cache(lambda: kernel.modelled_us))

    def microseconds(self, index):
        """A device's clock is the modelled time of its kernels. Modelling is slow, so it waits until now."""
        return sum(modelled_us() for modelled_us in self._kernels[index])


machine = Machine()
machine.reset()
_streams = threading.local()


def _index(where=None):
    index = where if isinstance(where, int | None) else torch.device(where).index
    return device.native.current_device() if index is None or index < 0 else index


@contextlib.contextmanager
def _on_device(where):
    before = _index()
    device.native.set_device(_index(where))
    try:
        yield
    finally:
        device.native.set_device(before)


class Stream:
    def __init__(self, device=None):
        self.index, self.limit = _index(device), {}

    def wait_stream(self, other):
        pass

    def synchronize(self):
        device.wait_for_device("synchronize")


_DEFAULT_STREAMS = Stream(0), Stream(1)


def _current_stream(where=None):
    return vars(_streams).get(str(_index(where)), _DEFAULT_STREAMS[_index(where)])


@contextlib.contextmanager
def _on_stream(stream):
    before = _current_stream(stream.index)
    setattr(_streams, str(stream.index), stream)
    try:
        with _on_device(stream.index):
            yield
    finally:
        setattr(_streams, str(stream.index), before)


def _stream_limit(stream):
    return {"cube_core_num": machine.cube_cores, "vector_core_num": 2 * machine.cube_cores} | stream.limit


def _set_stream_limit(stream, cube_num=-1, vector_num=-1):
    given = {"cube_core_num": cube_num, "vector_core_num": vector_num}
    stream.limit |= {name: count for name, count in given.items() if count != -1}


class Event:
    def __init__(self, enable_timing=False):
        self._microseconds = None

    def record(self, stream=None):
        self._microseconds = machine.microseconds((stream or _current_stream()).index)

    def synchronize(self):
        device.wait_for_device("synchronize")

    def elapsed_time(self, end):
        return (end._microseconds - self._microseconds) / 1000


class NPUGraph:
    def replay(self):
        device.wait_for_device("a replay")
        tally.replays += 1
        with _on_device(self.index), torch.inference_mode(), torch._C._DisableTorchDispatch():
            for step in self.capture.steps:
                step()


@contextlib.contextmanager
def _graph(npu_graph, pool=None, stream=None, capture_error_mode="global"):
    device.wait_for_device("a second capture")
    tally.captures += 1
    Capture.current = capture = Capture()
    try:
        with _on_stream(stream or Stream()):
            npu_graph.index = _index()
            yield
    finally:
        Capture.current = None
        capture.undo()
    npu_graph.capture = capture  # which keeps its memory, as a graph's pool does


def _format_cast(tensor, npu_format):
    result = npu_modules.format_cast(tensor.detach().cpu(), npu_format).to(tensor.device)
    if npu_format == npu_modules.FORMAT_NZ:
        result.untyped_storage().nz_shape = tensor.shape
    return result


def _format(tensor):
    return npu_modules.FORMAT_NZ if hasattr(tensor.untyped_storage(), "nz_shape") else npu_modules.FORMAT_ND


class Kernel:
    """What the vendor's `jit` returns. It is built at its first launch, and again after a failure."""

    def __init__(self, ours, name):
        self._ours, self._name, self._is_built = ours, name, False

    def __getitem__(self, grid):
        return lambda *args: self._launch(*grid, args)

    def _launch(self, stream, blocks, args):
        if not self._is_built:
            tally.builds.append(self._name)
            if machine.refuses(self._name):
                logging.error("stderr: kernel.cpp:1: the rehearsal's compiler refuses this")
                raise RuntimeError(f"Failed to compile kernel '{self._name}'")
            self._is_built = True
        tensors = list(filter(device.is_on_device, args))
        assert {each.device.index for each in tensors} == {_index()} == {stream.index}
        hosts = [device.raw(arg) if device.is_on_device(arg) else arg for arg in args]
        limit = _stream_limit(stream)
        sides = self._ours.parse(*hosts).sides
        budget = limit["vector_core_num"]
        if Side.CUBE in sides:
            budget = min(limit["cube_core_num"], budget // 2 if len(sides) == 2 else budget)
        if blocks > budget:
            raise RuntimeError(f"requested block_dim {blocks} exceeds the stream budget of {budget} block(s)")

        def step():
            with report.aside() as launched:
                self._ours[None, blocks](*hosts)
            machine.ran(stream.index, launched.kernels[0])

        tally.launches.append((self._name, blocks, stream.index))
        device.queue(step, tensors)


def _jit_over(our_jit):
    def jit(function=None, /, **options):
        def decorate(function):
            return Kernel(our_jit(**options)(function), options.get("name") or function.__name__)

        return decorate if function is None else decorate(function)

    return jit


def install():
    npu = {
        **dict.fromkeys(("is_available", "is_initialized"), lambda: True),
        **dict.fromkeys(("manual_seed_all", "set_rng_state", "empty_cache"), lambda *args, **kwargs: None),
        "_is_in_bad_fork": lambda: False,
        "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
        "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
        "device_count": lambda: len(_DEFAULT_STREAMS),
        "current_device": _index,
        "device": _on_device,
        "synchronize": lambda where=None: device.wait_for_device("synchronize"),
        "get_device_name": lambda where=None: machine.name,
        "get_device_properties": lambda where=None: SimpleNamespace(
            name=machine.name, **_stream_limit(Stream())
        ),
        "Stream": Stream,
        "stream": _on_stream,
        "current_stream": _current_stream,
        "get_stream_limit": _stream_limit,
        "set_stream_limit": _set_stream_limit,
        "Event": Event,
        "NPUGraph": NPUGraph,
        "graph": _graph,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: Capture.current is not None,
    }
    functions = {"npu_format_cast": _format_cast, "get_npu_format": _format, "__version__": "rehearsal"}
    functions["npu_fusion_attention"] = torch.ops.npu.npu_fusion_attention
    modules = vendor_modules(Home(lambda: Settings("sim"))) | package_tree(
        {"torch_npu": functions, "torch_npu.npu": npu}
    )
    language = modules["pypto_pro.language"]
    language.jit = _jit_over(language.jit)
    sys.modules.update(modules)
    torch._register_device_module(device.NAME, modules["torch_npu.npu"])
    torch.utils.generate_methods_for_privateuse1_backend()
