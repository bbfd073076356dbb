import _thread
import gc
import io
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pto_inductor.errors import BoundsError, KernelError, LimitError
from pto_inductor.targets.sim import progress, translate
from tests.targets.sim.harness import build, run, same, tile

TILE = {"t": tile((8, 16))}
DOUBLE = """
for row in pl.range(8 * pl.get_block_idx(), x.shape[0], 8 * pl.get_block_num()):
    pl.load(t, x, [row, 0])
    pl.mul(t, t, 2.0)
    pl.store(out, t, [row, 0])
"""


def counter(n):
    return {"out": torch.zeros(1, dtype=torch.int64), "n": n}


@pytest.mark.parametrize(
    "loop", ["for i in pl.range(2**40 + n)", "for i in pl.range(0, 9, n + 1)", "while n < 0"]
)
def test_an_endless_loop_is_refused(loop, monkeypatch):
    monkeypatch.setattr(translate, "STEP_LIMIT", 5000)
    with pytest.raises(LimitError, match="more than 5,000 loop iterations") as caught:
        run(counter(-1), vector=f"total = 0\n{loop}:\n    total = total + 1\nout[0] = total")
    assert caught.value.span.text == f"{loop}:"


def test_a_huge_bound_is_fine_if_the_loop_breaks():
    body = "for i in pl.range(0, n):\n    if i == 3:\n        out[0] = i\n        break"
    assert run(counter(2**62), vector=body).item() == 3


@pytest.fixture
def _interruptible():
    """A shell starts its background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python drops an interrupt that lands in a finaliser, or in a callback of the collector
    yield
    gc.enable()
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_stops_a_simulation_and_the_kernel_still_works():
    args = counter(400_000)
    kernel = build(args, vector="for i in pl.range(0, n):\n    out[0] = i")
    kernel(args["out"], 1)
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        kernel(*args.values())
    kernel(args["out"], 5)
    assert args["out"].item() == 4


def test_threads_share_a_kernel():
    inputs, outputs = torch.randn(2, 8, 400, 16)
    kernel = build({"x": inputs[0], "out": outputs[0]}, TILE, vector=DOUBLE)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(kernel[None, 3], inputs, outputs))
    same(outputs, 2 * inputs)


def test_offsets_past_two_to_the_31():
    out = torch.empty(2**26 + 8, 32, dtype=torch.int8)  # only the pages that are touched take memory
    body = "pl.expands(t, 7)\npl.store(out, t, [row, 0])\nout[row - 1, 31] = 9"
    run({"out": out, "row": 2**26}, {"t": tile((8, 32), "INT8")}, vector=body)
    assert (out[-8:] == 7).all()
    assert out[-9, 31] == 9


def test_empty_and_absent_tensors():
    types = dict.fromkeys(("x", "out"), "pl.Tensor[[pl.DYNAMIC, 16], pl.DT_FP32]")
    kernel = build({"x": None, "out": None}, TILE, vector=DOUBLE, types=types)
    kernel(torch.empty(0, 16), torch.empty(0, 16))
    with pytest.raises(BoundsError, match="`out` is None"):
        kernel(torch.ones(8, 16), None)


def test_a_tensor_can_still_be_resized_afterwards():
    out = run({"x": torch.ones(8, 16), "out": torch.zeros(8, 16)}, TILE, vector=DOUBLE)
    assert out.resize_(4096)[0] == 2


def test_printf_formats_stay_text(capsys):
    text = "{n} \\\\ '); raise SystemExit # 你好 $(x) "
    run(counter(-3), vector=f'pl.printf("{text}%+04d %x %.2f\\n", n, pl.const(255, pl.DT_UINT32), 0.5)')
    assert capsys.readouterr().out == "{n} \\ '); raise SystemExit # 你好 $(x) -003 ff 0.50\n"


@pytest.mark.parametrize("text", ["%s", "%n", "%(n)d", "%999999999d", "%*d", "100%"])
def test_other_conversions_are_refused(text):
    with pytest.raises(KernelError, match="cannot print"):
        run(counter(1), vector=f'pl.printf("{text}", n)')


def test_assertions_print_and_trap_stops(capsys):
    with pytest.raises(KernelError, match=r"reached pl.trap"):
        run(counter(1), vector='pl.pto_assert(n > 0, "fine")\npl.pto_assert(n > 5, "n is %d", n)\npl.trap()')
    printed = capsys.readouterr().out
    assert "n is 1" in printed
    assert "fine" not in printed


def test_dump_data_prints_a_window(capsys):
    x = torch.arange(128.0).view(8, 16)
    run(
        {"x": x},
        TILE,
        vector="pl.load(t, x, [0, 0])\npl.dump_data(t, [1, 2], [1, 2])\npl.dump_data(x, [7, 14], [1, 2])",
    )
    printed = capsys.readouterr().out
    assert "[[18. 19.]]" in printed
    assert "[[126. 127.]]" in printed


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar_shows_only_on_a_terminal(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    run({"x": torch.ones(4000, 16), "out": torch.ones(4000, 16)}, TILE, vector=DOUBLE, blocks=4)
    assert ("simulating kernel" in screen.getvalue()) == terminal
