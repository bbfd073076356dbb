import threading

import pytest
import torch

import pto_inductor
from pto_inductor import report as reporting


def function(x, w):
    return (x @ w).softmax(-1).cumsum(-1)


def run(**options):
    compiled = torch.compile(function, backend="pto", options={"strict": True, **options})
    inputs = torch.randn(40, 32), torch.randn(32, 48)
    with pto_inductor.explain() as report:
        compiled(*inputs)
        torch.testing.assert_close(compiled(*inputs), function(*inputs))
    return report


def test_kernels_fallbacks_and_the_table():
    report = run(target="sim")
    (kernel,), (fallback,) = report.kernels, report.fallbacks
    assert (kernel.launches, report.matmul_share, fallback.op) == (2, 1.0, "aten.cumsum")
    assert kernel.modelled_us > 0 and "def launch(" in kernel.source
    assert all(
        text in str(report) for text in (kernel.name, "Modelled µs", "aten.cumsum", "100% of the matmul")
    )
    assert run(**kernel.config).kernels[0].source == kernel.source


def test_a_run_on_the_cpu_has_no_modelled_time(tmp_path):
    report = run(target="cpu", tile={"m": 32})
    assert report.kernels[0].modelled_us is None and "odelled" not in str(report)
    with pytest.raises(pto_inductor.KernelError, match="No kernel ran on sim"):
        report.save_trace(tmp_path / "run.json")


def test_reports_nest_see_other_threads_and_print_text_as_it_is():
    with pto_inductor.explain() as outer:
        with pto_inductor.explain() as inner:
            thread = threading.Thread(target=reporting.record_fallback, args=("[bold]op", "[/] :smile:"))
            thread.start()
            thread.join()
        reporting.record_fallback("later", "reason")
    assert [len(each.fallbacks) for each in (outer, inner)] == [2, 1]
    assert "[bold]op" in str(inner) and "[/] :smile:" in str(inner)
