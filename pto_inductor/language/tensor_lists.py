"""Lists of tensors behind one pointer: the host's descriptor, and how `sim` and `cpu` reach its tensors."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pto_inductor.errors import LaunchError
from pto_inductor.language.values import is_integer

_WORD = 8
_ALIGNMENT = 512  # as the device's allocator has it
_NO_SHAPE = 0xFFFFFFFF


def make_list_tensor_desc(addrs: Sequence[int], shape: Sequence[Any] | None = None) -> torch.Tensor:
    """Describes the tensors at `addrs` for `dynamic_input_ptr`. `shape` is one for all, or one for each."""
    count = len(addrs)
    if not count:
        raise LaunchError("a list of tensors needs at least one address")
    if shape is None:
        return torch.tensor([3 * _WORD, count << 32, _NO_SHAPE, *addrs])
    shapes = list(shape) if shape and isinstance(shape[0], list | tuple) else [shape] * count
    if len(shapes) != count or len({len(each) for each in shapes}) != 1:
        raise LaunchError(f"{count} addresses need one shape, or {count} shapes of one rank, not {shape!r}")
    if not shapes[0] or not all(is_integer(size) and size > 0 for each in shapes for size in each):
        raise LaunchError(f"a shape is one or more positive integers, not {shape!r}")
    records = [word for each in shapes for word in (0, *each)]
    records[0] = count << 32 | len(shapes[0])
    return torch.tensor([(1 + len(records)) * _WORD, *records, *addrs])


@contextlib.contextmanager
def gathered(descriptor: Any, name: str) -> Iterator[torch.Tensor]:
    """A descriptor that is followed by copies of its tensors, and holds their offsets in place of addresses.

    The targets check every access against the argument that it goes through, so they cannot follow a bare
    address. What the kernel changes in the copies is written back.
    """
    is_words = isinstance(descriptor, torch.Tensor) and descriptor.dtype is torch.int64
    words = descriptor.flatten().tolist() if is_words and not descriptor.is_meta else []
    first, count = (words[0] // _WORD, words[1] >> 32) if len(words) > 2 else (0, 0)
    if not 0 < first < first + count <= len(words):
        raise LaunchError(f"`{name}` describes no list of tensors", hint="use pl.make_list_tensor_desc")
    storages = _live_storages()
    places: dict[int, tuple[int, torch.Tensor]] = {}
    end = len(words) * _WORD
    for position in range(first, first + count):
        address = words[position]
        start = next((each for each in storages if each <= address < each + storages[each].nbytes()), None)
        if start is None:
            message = f"tensor {position - first} of the list `{name}` is at {address:#x}, where no tensor is"
            raise LaunchError(message, hint="keep the tensors alive until the launch")
        if start not in places:
            end += -end % _ALIGNMENT
            places[start] = end, torch.empty(0, dtype=torch.uint8).set_(storages[start])
            end += storages[start].nbytes()
        words[position] = places[start][0] + address - start
    staged = torch.zeros(end, dtype=torch.uint8)
    staged[: len(words) * _WORD] = torch.tensor(words).view(torch.uint8)
    for offset, data in places.values():
        staged[offset : offset + len(data)] = data
    yield staged
    for offset, data in places.values():
        if not torch.equal(copy := staged[offset : offset + len(data)], data):
            data.copy_(copy)


def _live_storages() -> dict[int, torch.UntypedStorage]:
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = {}
    for tensor in tensors:
        # Sparse tensors, and those that tracing leaves, have no memory.
        with contextlib.suppress(RuntimeError):
            if tensor.is_cpu:
                storage = tensor.untyped_storage()
                storages[storage.data_ptr()] = storage
    return storages
