"""A graph is traced once, and later compilations load it from torch's cache."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import pto_inductor
from pto_inductor import backend, cache
from pto_inductor.lowering import Refusal
from pto_inductor.runtime import graphs, stored_groupings, wrapper
from tests.graphs.harness import check, compiled, recording

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch's cache holds only Inductor's results"
)


@pytest.fixture(autouse=True)
def torchs_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    counters.clear()
    return tmp_path / "torch"


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def entries(folder):
    return sorted(folder.glob("aotautograd/*/*"))


def attend(q, k, v):
    out = F.scaled_dot_product_attention(q[:, :, 1:], k, v, is_causal=True)
    return out.sin() * torch.tensor(3.0) + torch.tensor([1.0, 2.0]).cos().repeat(8)


def qkv(length=12):
    return [torch.randn(2, 3, length, 16) for _ in range(3)]


def softmax(x):
    return (x * 2).softmax(-1)


def check_softmax(**options):
    assert check(softmax, lambda: [torch.randn(4, 8)], **options).forms


def described(run):
    kernels = [(each.source, each.origin) for each in run.report.kernels]
    return kernels, [(each.op, each.reason, each.source) for each in run.report.fallbacks]


def test_a_loaded_graph_runs_the_same_kernels_in_both_passes():
    traced, loaded = (check(attend, qkv, grad=True, dynamic=True) for _ in range(2))
    assert hits() == 1 and described(loaded) == described(traced)
    assert {"attention", "attention_gradient"} <= set(loaded.names)


def test_a_loaded_graph_knows_which_sizes_are_equal():
    def gated(x):
        gate, up = x.chunk(2, -1)
        return (F.silu(gate) * up).softmax(-1)

    def grouped(q, k):
        return F.scaled_dot_product_attention(q, k, k, enable_gqa=True)

    def inputs():
        return [torch.randn(5, 64), torch.randn(3, 6, 9, 16), torch.randn(3, 2, 11, 16)]

    traced, loaded = (check(lambda x, *qk: (gated(x), grouped(*qk)), inputs, dynamic=True) for _ in range(2))
    assert hits() == 1 and described(loaded) == described(traced) and "attention" in loaded.names


def test_a_loaded_graph_is_planned_for_this_processs_sizes():
    runs = [check(softmax, lambda n=n: [torch.randn(5, n)], dynamic=True) for n in (8, 300)]
    with mock.patch.object(graphs.CompiledGraph, "_for_new_bucket", side_effect=AssertionError):
        runs.append(check(softmax, lambda: [torch.randn(5, 70)], dynamic=True))
    assert hits() == 2 and all(run.forms for run in runs)


def test_a_backward_pass_may_run_twice_whether_traced_or_loaded():
    x = torch.randn(4, 8, requires_grad=True)
    for _ in range(2):
        torch._dynamo.reset()
        loss = compiled(lambda x: x.tanh().exp().sum())(x)
        gradients = [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]
        torch.testing.assert_close(gradients, [x.tanh().exp() * (1 - x.tanh() ** 2)] * 2)
    assert hits() == 1


def test_the_report_names_this_processs_lines_and_modules():
    class First(torch.nn.Module):
        def forward(self, x):
            return x.softmax(-1).sin()

    class Second(torch.nn.Module):
        def forward(self, x):
            return x.softmax(-1).sin()

    for kind in First, Second:
        layer = kind()
        report = check(lambda x, layer=layer: layer(x * 2), lambda: [torch.randn(4, 8)]).report
        line = f"{__file__}:{kind.forward.__code__.co_firstlineno + 1}"
        assert report.fallbacks[0].source == line and report.kernels[0].origin == f"{kind.__name__}, {line}"
    assert hits() == 1


def test_a_loaded_attention_that_is_refused_stays_sdpa(monkeypatch):
    check(attend, qkv)
    monkeypatch.setattr(wrapper.Launcher, "__call__", mock.Mock(side_effect=Refusal("too wide")))
    for expected_hits in 1, 3:
        assert check(attend, qkv).left("flash_attention") and hits() == expected_hits


def test_options_targets_versions_and_backends_have_their_own_entries(monkeypatch):
    torch._dynamo.reset()
    with torch._functorch.config.patch(force_autograd_cache=True), torch.no_grad():
        torch.compile(softmax, backend="aot_eager")(torch.randn(4, 8))
    for options in {}, {"target": "cpu"}, {"vector": "tile"}, {"chip": "950DT_9581"}:
        check_softmax(**options)
    monkeypatch.setattr(cache, "code_digest", lambda: "another version")
    check_softmax()
    assert hits() == 0
    check_softmax()
    assert hits() == 1


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_entry_is_a_miss(torchs_cache, damage):
    check_softmax()
    (path,) = entries(torchs_cache)
    data = bytearray(path.read_bytes())
    data[data.index(b"\x78\x01", data.index(b"StoredGraph")) + 100] ^= 1  # inside the compressed graph
    path.write_bytes(data[:-9] if damage == "cut" else data)
    for expected_hits in 0, 1:
        check_softmax()
        assert hits() == expected_hits


def test_nothing_is_loaded_from_a_folder_that_anyone_can_write_to(torchs_cache):
    check_softmax()
    torchs_cache.chmod(0o777)
    check_softmax()
    assert hits() == 0


def test_a_changed_gradient_of_a_custom_op_is_seen():
    @torch.library.custom_op("pto_tests::copied", mutates_args=())
    def copied(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copied.register_fake(torch.empty_like)
    for factor in 1, 2:
        copied.register_autograd(lambda context, gradient, factor=factor: gradient * factor)
        assert check(lambda x: softmax(copied(x)), lambda: [torch.randn(4, 8)], grad=True).forms


def test_inputs_that_overlap_do_not_get_the_trace_of_inputs_that_were_apart():
    def function(written, read):
        written += 1
        return read * 2

    for start in (4, 2):
        torch._dynamo.reset()
        ours, eager = torch.arange(8), torch.arange(8)
        result = compiled(function)(ours[:4], ours[start : start + 4])
        torch.testing.assert_close((result, ours), (function(eager[:4], eager[start : start + 4]), eager))


def test_a_trace_that_warned_is_not_kept(torchs_cache, monkeypatch):
    monkeypatch.setattr(backend, "recompute_scores", lambda *args: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        check_softmax(grad=True, strict=False)
    assert not entries(torchs_cache)


def test_a_function_compiled_ahead_keeps_its_branches_and_writes_and_needs_the_same_version(
    monkeypatch, tmp_path
):
    def function(x, table, at):
        table.index_copy_(0, at, softmax(x))
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x])

    def load():
        with open(tmp_path / "function", "rb") as file:
            return torch.compiler.load_compiled_function(file)

    x, at, tables = torch.randn(2, 8), torch.tensor([3, 1]), [torch.zeros(5, 8) for _ in range(2)]
    with recording() as run:
        # Torch cannot load its own guards of `cond`.
        unguarded = compiled(function, fullgraph=True, guard_filter_fn=lambda guards: [False] * len(guards))
        ahead = unguarded.aot_compile(((x, tables[0], at), {}))
        ahead.save_compiled_function(str(tmp_path / "function"))
        for each in x, -x:
            torch.testing.assert_close(load()(each, tables[0], at), function(each, tables[1], at))
    assert sum("softmax" in name for name in run.names) == 2 and torch.allclose(*tables)
    monkeypatch.setattr(cache, "code_digest", lambda: "another version")
    with pytest.raises(RuntimeError, match="another version of pto_inductor"):
        load()


def test_a_large_graph_is_grouped_once_and_a_damaged_grouping_again(monkeypatch, tmp_path):
    monkeypatch.setenv("PTO_CACHE_DIR", str(tmp_path / "pto"))
    monkeypatch.setattr(stored_groupings, "FEWEST_VALUES", 1)
    monkeypatch.setattr(graphs, "group", group := mock.Mock(wraps=graphs.group))
    first, second = (check(attend, qkv, grad=True) for _ in range(2))
    assert group.call_count == 2 and described(first) == described(second)
    for entry in cache.entries():
        if entry.kind == cache.GROUPINGS:
            entry.path.write_bytes(entry.path.read_bytes()[:-1])
    assert described(check(attend, qkv, grad=True)) == described(first) and group.call_count == 4


def test_another_process_takes_saved_artifacts_and_a_function_compiled_ahead(tmp_path):
    inputs = [each.requires_grad_() for each in qkv()]
    options = {"target": "sim", "strict": True}
    with recording(), torch.compiler._cache.CacheArtifactManager.with_fresh_cache():
        torch.compile(attend, backend="pto", options=options)(*inputs)
        (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    ahead = torch.compile(attend, backend="pto", options=options, fullgraph=True).aot_compile(
        (tuple(inputs), {})
    )
    with pto_inductor.explain() as report:
        torch.testing.assert_close(ahead(*inputs), attend(*inputs))
    assert report.matmul_share == 1
    ahead.save_compiled_function(str(tmp_path / "function"))
    script = f"""
        import torch
        torch.set_num_threads({torch.get_num_threads()})  # torch guards on it
        torch.compiler.load_cache_artifacts(open({str(tmp_path / "artifacts")!r}, "rb").read())
        with open({str(tmp_path / "function")!r}, "rb") as file:
            ahead = torch.compiler.load_compiled_function(file)
        from tests.test_traces import attend, hits, pto_inductor, qkv
        inputs = [each.requires_grad_() for each in qkv()]
        for function in ahead, torch.compile(attend, backend="pto", options={options}):
            with pto_inductor.explain() as report:
                results = [f(*inputs) for f in (function, attend)]
                torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), inputs)) for y in results])
            print(report.matmul_share, hits())
    """
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "elsewhere")},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == ["1.0", "0", "1.0", "1"], result.stderr
