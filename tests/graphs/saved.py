"""Watches what a compiled forward pass saves for its backward pass."""

import contextlib

import torch

from pto_inductor import report


class Saved(dict):
    """The elements and the type of each storage."""

    def multiples_of(self, count):
        return [dtype for elements, dtype in self.values() if elements % count == 0]


@contextlib.contextmanager
def saving():
    """For a block that calls `check`, whose eager runs are left out."""
    saved = Saved()

    def note(tensor):
        if report.is_recording() and not torch.compiler.is_compiling() and type(tensor) is torch.Tensor:
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage.nbytes() // tensor.itemsize, tensor.dtype
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield saved
