"""What is promised to users. A change here that removes or alters anything breaks their programs."""

import dataclasses
import inspect

import pytest

import pto_inductor
from pto_inductor import cli, report
from pto_inductor.options import Options

ERRORS = ["BoundsError", "CapacityError", "DeadlockError", "RaceError", "UninitializedError"]


def parameters(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def test_names():
    assert set(pto_inductor.__all__) == {*ERRORS, "KernelError", "autotune", "checking", "explain", "target"}
    assert all(issubclass(getattr(pto_inductor, name), pto_inductor.KernelError) for name in ERRORS)


def test_signatures():
    kernels = pto_inductor.kernels
    functions = {name: getattr(pto_inductor, name) for name in ("autotune", "checking", "explain", "target")}
    functions |= {name: getattr(kernels, name) for name in kernels.__all__}
    assert {name: parameters(function) for name, function in functions.items()} == {
        "autotune": "(configs, key=None, ignore=())",
        "checking": "(*, keep_going=False, ignore=(), blocks=None)",
        "explain": "()",
        "target": "(name)",
        "add": "(a, b)",
        "attention": "(q, k, v, *, scale=None, vector='vf')",
        "matmul": "(a, b)",
        "matmul_softmax": "(a, b, *, handoff='onchip')",
        "softmax": "(x)",
    }


def test_options_and_their_defaults():
    assert dataclasses.asdict(Options()) == {
        "target": "auto",
        "handoff": "auto",
        "preload": None,
        "vector": "auto",
        "tile": (),
        "depth": None,
        "order": "auto",
        "split": "auto",
        "chip": "950PR_958x",
        "autotune": False,
        "strict": False,
        "freezing": False,
    }


def test_the_report():
    def public(instance):
        return {name for name in dir(instance) if not name.startswith("_")}

    assert public(report.Report()) == {
        "kernels",
        "fallbacks",
        "matmul_share",
        "modelled_us",
        "floor_us",
        "save_sources",
        "save_trace",
        "save_plot",
    }
    assert public(report.KernelRecord("", "", {})) == {
        "name",
        "source",
        "config",
        "launches",
        "modelled_us",
        "floor_us",
        "origin",
        "buffer_map",
        "profile",
    }
    assert public(report.Fallback("", "")) == {"op", "reason", "source", "estimated_us"}


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ([], ["run", "info", "cache"]),
        (["run"], ["--target {sim,cpu}", "--no-check", "--report", "--trace F", "--plot F", "-m"]),
        (["run"], ["--keep-going", "--ignore", "--blocks", "--chip", "--full-ub", "--map", "--profile"]),
        (["cache"], ["list", "clear", "export", "import"]),
        (["cache", "clear"], ["--records"]),
    ],
)
def test_the_command_line(command, words, capsys):
    with pytest.raises(SystemExit):
        cli.main([*command, "--help"])
    shown = capsys.readouterr().out
    assert all(word in shown for word in words)
