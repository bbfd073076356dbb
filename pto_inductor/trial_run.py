"""`pto info --check`: builds one kernel of each kind on this machine, and compares it with eager."""

from __future__ import annotations

import functools
import json
import platform
import shutil
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pto_inductor import chip, kernels, report
from pto_inductor.backend import compile_graph
from pto_inductor.targets import npu, settings
from pto_inductor.tuning.search import host_timer

FORMAT = 1
_SLACK = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}  # as docs/compiling.md states
_TIMED_SECONDS = 0.05


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Tensor]
    shapes: Sequence[Sequence[int]]
    dtype: torch.dtype = torch.bfloat16
    trains: bool = False
    options: dict[str, Any] | None = None
    modelled_on: str = "meta"  # "cpu" where the time depends on the values
    ready_kernel: Callable[..., Tensor] | None = None  # a hand-written one, in place of compiling `function`


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _masked(q: Tensor, k: Tensor, v: Tensor, noise: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, attn_mask=noise > -1)


def _loss(x: Tensor, weight: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight) / 8, torch.arange(len(x), device=x.device))


_HEADS, _FEW_HEADS = [(1, 8, 500, 128)] * 3, [(1, 2, 200, 64)] * 3
# Simple ones come first, since a kernel that faults can leave the device unable to run the rest.
CASES = (
    Case("pointwise, Tile API", lambda x, y: F.silu(x) * y, [(500, 1000)] * 2, options={"vector": "tile"}),
    Case("softmax", lambda x: (x * 2).softmax(-1), [(500, 1000)], torch.float32),
    Case("RMSNorm", _rms_norm, [(500, 1024), (1024,)]),
    Case("ready matmul", torch.matmul, [(500, 512), (512, 1000)], torch.float16, ready_kernel=kernels.matmul),
    Case("linear + GELU", lambda *args: F.gelu(F.linear(*args)), [(500, 512), (1000, 512), (1000,)]),
    Case(
        "linear + RMSNorm",
        lambda x, w, y, g: _rms_norm(x @ w + y, g),
        [(500, 256), (256, 512), (500, 512), (512,)],
    ),
    Case("matmul + softmax", lambda x, w: (x @ w / 8).softmax(-1), [(500, 64), (64, 1000)], torch.float32),
    Case("attention through memory", _causal, _FEW_HEADS, torch.float16, options={"handoff": "workspace"}),
    Case("causal attention", _causal, _HEADS),
    Case(
        "masked attention",
        _masked,
        [*[(1, 2, 300, 64)] * 3, (1, 1, 300, 300)],
        torch.float16,
        modelled_on="cpu",
    ),
    Case("decoding", F.scaled_dot_product_attention, [(1, 8, 1, 128), *[(1, 8, 2000, 128)] * 2]),
    Case("attention's gradient", _causal, _FEW_HEADS, trains=True),
    Case("loss and its gradient", _loss, [(200, 128), (1000, 128)], torch.float32, trains=True),
)


def run(path: Path, target: str, facts: dict[str, Any]) -> bool:
    """Whether all passed. The file is written before each case too, so that it says which one crashed."""
    device = torch.empty(0, device="npu" if target == "npu" else "cpu").device
    part = npu.chip_of(device) if target == "npu" else chip.DEFAULT_CHIP
    results: list[dict[str, Any]] = []
    whole = {
        "format": FORMAT,
        "target": target,
        "modelled_chip": part,
        **_versions(),
        **facts,
        "cases": results,
    }

    def save() -> None:
        path.write_text(json.dumps(whole, indent=2) + "\n", encoding="utf-8")

    save()
    print(
        f"\nTimes in µs: the whole call measured on {target}, and its kernels modelled for the Ascend {part}."
    )
    print(_row("", "", "measured", "eager", "modelled"))
    for case in CASES:
        results.append(result := {"name": case.name, "status": "did not finish"})
        save()
        try:
            _check(case, result, settings.Settings(target, part), device)
        except Exception as error:
            result |= {"status": "failed", "error": str(error), "traceback": traceback.format_exc()}
        times = (result.get(f"{name}_us") for name in ("measured", "eager_measured", "modelled"))
        print(
            _row(case.name, result["status"], *("" if each is None else f"{each:.1f}" for each in times)),
            flush=True,
        )
        if "error" in result:
            print("  " + result["error"].strip().partition("\n")[0])
        save()
    passed = sum(each["status"] == "ok" for each in results)
    print(f"{passed} of {len(results)} passed. The details are in {path}.")
    return passed == len(results)


def _row(name: str, status: str, *times: str) -> str:
    return f"{name:<26}{status:<8}{''.join(f'{each:>11}' for each in times)}".rstrip()


def _versions() -> dict[str, Any]:
    return {
        "pto_inductor": metadata.version("pto_inductor"),
        "torch": torch.__version__,
        "torch_npu": getattr(sys.modules.get("torch_npu"), "__version__", None),
        "bisheng": shutil.which("bisheng"),
        "python": platform.python_version(),
        "platform": platform.platform(),
    }


def _check(case: Case, result: dict[str, Any], chosen: settings.Settings, device: torch.device) -> None:
    """Fills `result` in as it goes, so that a failure keeps what came before it."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(case.dtype) for shape in case.shapes]
    result |= {"dtype": str(case.dtype), "shapes": case.shapes}
    with report.explain() as model:
        _call(case, _ours(case, settings.Settings("sim", chosen.chip)), values, case.modelled_on)()
    result["modelled_us"] = round(sum(kernel.modelled_us or 0 for kernel in model.kernels), 2)

    ours, eager = (_call(case, function, values, device) for function in (_ours(case, chosen), case.function))
    start = time.perf_counter()
    with report.explain() as launched:
        actual = [each.cpu() for each in ours()]
    result["first_call_seconds"] = round(time.perf_counter() - start, 1)
    result["kernels"] = [{"name": each.name, "config": each.config} for each in launched.kernels]
    result["left_to_aten"] = {each.op: each.reason for each in launched.fallbacks}
    if not launched.kernels:
        raise RuntimeError(f"no kernel ran: {result['left_to_aten']}")

    exact = _call(case, case.function, [each.double() for each in values], "cpu")()
    error, eager_error = _error(actual, exact), _error(eager(), exact)
    result |= {"relative_error": f"{error:.2e}", "eager_relative_error": f"{eager_error:.2e}"}
    if not error <= 2 * eager_error + _SLACK[case.dtype]:
        text = f"off by {error:.1e} of the largest value, where eager is off by {eager_error:.1e}"
        result |= {"status": "wrong", "error": text, "sources": [each.source for each in launched.kernels]}
        return
    result |= {"measured_us": _microseconds(ours, device), "eager_measured_us": _microseconds(eager, device)}
    result["status"] = "ok"


def _ours(case: Case, chosen: settings.Settings) -> Callable[..., Tensor]:
    if case.ready_kernel:
        return functools.partial(_launch_with, chosen, case.ready_kernel)
    # On a CPU, a pinned plan is fused even where ATen would be faster.
    pinned = {"preload": 1} if chosen.target == "cpu" else {}
    options = {"target": chosen.target, "chip": chosen.chip, "strict": True, **pinned, **(case.options or {})}
    torch.compiler.reset()
    return torch.compile(
        lambda *args: case.function(*args), backend=compile_graph, dynamic=False, options=options
    )


def _launch_with(chosen: settings.Settings, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    with settings.use(chosen):
        return function(*inputs)


def _call(
    case: Case, function: Callable[..., Tensor], values: list[Tensor], device: Any
) -> Callable[[], list[Tensor]]:
    inputs = [each.to(device, copy=True).requires_grad_(case.trains) for each in values]

    def call() -> list[Tensor]:
        out = function(*inputs)
        gradients = torch.autograd.grad(out, inputs, out.detach()) if case.trains else ()
        return [out.detach(), *gradients]

    return call


def _error(results: list[Tensor], exact: list[Tensor]) -> float:
    """The largest, as a share of each result's largest value. It is NaN if any value is."""
    pairs = zip(results, exact, strict=True)
    return float(torch.stack([(a.cpu().double() - b).abs().max() / b.abs().max() for a, b in pairs]).max())


def _microseconds(call: Callable[[], object], device: torch.device) -> float:
    once = host_timer(call)
    if device.type != "npu":
        return round(statistics.median(once() for _ in range(9)), 2)
    launches = max(1, min(npu.TIMED_LAUNCHES, int(_TIMED_SECONDS * 1e6 / once())))
    timer = npu.timer(call, device, launches=launches)
    return round(min(timer(), timer()), 2)  # the first replay also loads the graph
