"""Threads, child processes and long runs."""

import ctypes
import gc
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from pto_inductor.errors import BoundsError, LaunchError
from pto_inductor.targets import cpu
from tests.targets.cpu import programs
from tests.targets.cpu.programs import F32
from tests.targets.cpu.support import load, tensor, tile

# Each block adds one to its row, and the first hundred do so many times.
_COUNTING = f"""
@pl.jit(auto_mutex=True)
def kernel(counts: {tensor(F32)}):
    with pl.section_vector():
        row = {tile(1, 8, F32, 0)}
        block = pl.get_block_idx()
        for _ in pl.range(0, 201 if block < 100 else 1):
            pl.load(row, counts, [block, 0])
            pl.add(row, row, 1.0)
            pl.store(counts, row, [block, 0])
"""


@pytest.fixture(scope="module")
def kernel():
    return load(programs.matmul_source(F32))


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def multiplies(kernel=None):
    args, product = programs.matmul_arguments(700, 70, 90, F32, b_turned=1)
    (kernel or load(programs.matmul_source(F32)))[None, 6](*args)
    assert torch.equal(args[2], product)


def test_the_number_of_threads_follows_torch(kernel):
    for count in (1, 3, 2):
        torch.set_num_threads(count)
        multiplies(kernel)
        assert cpu.describe()["threads"] == str(count)


@pytest.mark.parametrize(("threads", "blocks"), [(2, 1), (2, 1001), (5, 3), (7, 1001)])
def test_each_block_runs_once_however_uneven_their_work(threads, blocks):
    torch.set_num_threads(threads)
    counts = torch.zeros(blocks, 8)
    load(_COUNTING)[None, blocks](counts)
    assert torch.equal(counts[:, 0], (torch.arange(blocks) < 100) * 200.0 + 1)


def test_too_many_blocks_are_refused():
    with pytest.raises(LaunchError, match="at most 4,294,967,295 blocks"):
        load(_COUNTING)[None, 2**32](torch.zeros(1, 8))


def test_calls_from_several_threads(kernel):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(multiplies, [kernel] * 24))


def test_a_fault_on_one_thread_ends_the_launch_and_spoils_no_later_one(kernel):
    (a, *others), _ = programs.matmul_arguments(700, 70, 90, F32)
    with pytest.raises(BoundsError):
        kernel[None, 6](a[:-1], *others)
    multiplies(kernel)


def _launch_and_compare(kernel, args, product):
    kernel[None, 6](*args)
    assert (args[2].numpy() == product.numpy()).all()  # torch's own threads would hang here


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_can_launch(kernel, method):
    multiplies(kernel)
    work = (
        (_launch_and_compare, (kernel, *programs.matmul_arguments(700, 70, 90, F32)))
        if method == "fork"
        else (multiplies, ())
    )
    child = multiprocessing.get_context(method).Process(target=work[0], args=work[1], daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


class _MallocCounts(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t) for name in ("_0", "_1", "_2", "_3", "mapped", "_5", "_6", "used", "_8", "_9")
    ]


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_memory_stays_flat(kernel):
    mallinfo = ctypes.CFUNCTYPE(_MallocCounts)(("mallinfo2", ctypes.CDLL(None)))
    args, _ = programs.matmul_arguments(20, 70, 20, F32)

    def in_use_after_a_round():
        for _ in range(500):
            kernel(*args)
            with pytest.raises(BoundsError):
                kernel(*args[:4], 999, *args[5:])
        gc.collect()
        counts = mallinfo()
        return counts.used + counts.mapped + 16 * sys.getallocatedblocks()

    sizes = [in_use_after_a_round() for _ in range(6)]
    # A thread takes its memory at its first block, however late that comes. A leak shows in every round.
    assert min(after - before for before, after in pairwise(sizes)) < 4000
