"""A real PrivateUse1 device named `npu`, whose memory is the host's. Importing this cannot be undone.

Each ATen op runs as the CPU's, on the same bytes. As on a chip, fresh memory holds rubbish, the host cannot
read during a capture, and what is captured takes effect only when it is replayed.
"""

import ctypes
import subprocess
from collections import Counter
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from pto_inductor import cache
from pto_inductor.compat import npu_modules
from pto_inductor.targets.cpu import toolchain

aten = torch.ops.aten
NAME = "npu"


def _build(folder):
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-w", "-shared", "-fPIC", f"-I{home / 'include'}", f"-L{home / 'lib'}"]
    command = [*toolchain.find().command, *flags, _SOURCE, "-ltorch_cpu", "-lc10", "-o", folder / "memory.so"]
    subprocess.run(command, check=True)
    return (folder / "memory.so").read_bytes()


_SOURCE = Path(__file__).with_name("memory.cpp")
native = ctypes.CDLL(str(cache.library(cache.digest(_SOURCE.read_text(), torch.__version__), _build)))
torch.utils.rename_privateuse1_backend(NAME)


class Tally:
    """What the device was asked to do since `reset`."""

    def reset(self):
        self.ops = Counter()  # by name, without the overload
        self.reads = 0  # back to the host
        self.launches = []  # the kernel's name, its blocks and the current device
        self.builds = []  # kernels' names
        self.captures = self.replays = 0


tally = Tally()
tally.reset()


class Capture:
    """Steps run while they are recorded, so that later ones see sound data, and are undone at the end."""

    current = None

    def __init__(self):
        self.steps, self._before = [], {}

    def add(self, step, tensors):
        self.steps.append(step)
        for storage in (each.untyped_storage() for each in tensors):
            if storage.data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, _bytes(storage).clone()

    def undo(self):
        for storage, contents in self._before.values():
            _bytes(storage).copy_(contents)


def queue(step, tensors):
    """Runs a step of the device's work on `tensors`, which reaches them only by their addresses."""
    if Capture.current:
        Capture.current.add(step, tensors)
    step()


def wait_for_device(why):
    if Capture.current:
        raise RuntimeError(f"{why} waits for the device, which is not allowed during a capture")


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _bytes(storage):
    host = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(host)


def raw(tensor):
    """A CPU tensor over the same bytes: what a kernel sees through a bare address."""
    return _view(_bytes(tensor.untyped_storage()), tensor)


def _view(memory, like):
    empty = torch.empty(0, dtype=like.dtype, device="cpu")
    return empty.set_(memory.untyped_storage(), like.storage_offset(), like.shape, like.stride())


def _for_aten(tensor):
    """The vendor's own ops know a tensor's format."""
    shape = getattr(tensor.untyped_storage(), "nz_shape", None)
    if shape is None:
        return raw(tensor)
    blocks = _bytes(tensor.untyped_storage()).view(tensor.dtype).view(shape)
    blocks._npu_format = npu_modules.FORMAT_NZ
    return _view(npu_modules.format_cast(blocks, npu_modules.FORMAT_ND), tensor)


def _depends_on_data(op, args):
    if op is aten.index.Tensor or op is aten.index.Tensor_out:
        return any(each is not None and each.dtype is torch.bool for each in args[1])
    return bool({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags))


def run(op, args, kwargs, function=None):
    """Runs an op on the device, as `function` or as the CPU's kernel of that op."""
    tally.ops[op.overloadpacket.__name__] += 1
    if _depends_on_data(op, args):
        wait_for_device(op)
        tally.reads += 1
    leaves, structure = pytree.tree_flatten((args, kwargs))
    tensors = list(filter(is_on_device, leaves))
    device = tensors[0].device if tensors else kwargs["device"]
    for each in leaves:
        if torch.is_tensor(each) and each.device != device and (each.dim() or not each.is_cpu):
            raise RuntimeError(f"{op} got tensors on {device} and {each.device}")
    written = [kwargs[each.name] for each in op._schema.arguments if each.is_out]
    unsized = {id(each) for each in pytree.tree_leaves(written) if not each.numel()}

    def on_host(leaf):
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        if id(leaf) in unsized:
            return torch.empty(0, dtype=leaf.dtype, device="cpu")
        return _for_aten(leaf) if is_on_device(leaf) else leaf.clone() if torch.is_tensor(leaf) else leaf

    hosts = list(map(on_host, leaves))
    given = {id(host): leaf for host, leaf in zip(hosts, leaves, strict=True) if torch.is_tensor(host)}
    host_args, host_kwargs = pytree.tree_unflatten(hosts, structure)
    fresh = {}  # where each new result goes

    def step():
        results = (function or op)(*host_args, **host_kwargs)
        for number, result in enumerate(pytree.tree_leaves(results)):
            if number in fresh:
                fresh[number].copy_(result)
        return results

    if Capture.current:
        Capture.current.add(step, tensors)
    results, layout = pytree.tree_flatten(step())
    for number, result in enumerate(results):
        if not torch.is_tensor(result):
            continue
        results[number] = passed = given.get(id(result))
        if passed is None or id(passed) in unsized:
            new = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
            if Capture.current:
                Capture.current.add(lambda: None, [new])
            fresh[number] = raw(new).copy_(result)
            storage = new.untyped_storage()
            results[number] = new if passed is None else passed.set_(storage, 0, new.shape, new.stride())
    return pytree.tree_unflatten(results, layout)


def _copy_from(source, target, non_blocking=False):
    tally.ops["copy"] += 1
    if source.is_cpu or target.is_cpu:
        wait_for_device("a copy to or from the host")
        tally.reads += target.is_cpu
    to, read = (
        raw(target) if is_on_device(target) else target,
        _for_aten(source) if is_on_device(source) else source,
    )
    queue(lambda: to.copy_(read), filter(is_on_device, (source, target)))
    return target


def _resize(tensor, size, memory_format=None):
    new = torch.empty(size, dtype=tensor.dtype, device=tensor.device)
    if new.numel() <= tensor.numel():
        return tensor.set_(tensor.untyped_storage(), tensor.storage_offset(), new.shape, new.stride())
    return tensor.set_(new.untyped_storage(), 0, new.shape, new.stride())


def _set_storage(tensor, storage):
    return tensor.set_(storage, 0, [storage.nbytes() // tensor.itemsize], [1])


_fallback, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(lambda op, *args, **kwargs: run(op, args, kwargs), "PrivateUse1")
_aten.impl("_copy_from", _copy_from, "PrivateUse1")
_aten.impl("resize_", _resize, "PrivateUse1")
_aten.impl("set_.source_Storage", _set_storage, "PrivateUse1")
