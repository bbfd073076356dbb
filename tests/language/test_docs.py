import re
import runpy
import textwrap
from pathlib import Path

import pytest
import torch

import pto_inductor
from pto_inductor import errors
from tests.language.mutations import TUTORIAL

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("target", ["sim", "cpu"])
@pytest.mark.parametrize("program", sorted(TUTORIAL.glob("[1-5]*.py")), ids=lambda path: path.stem)
def test_a_tutorial_program_checks_its_own_answer(program, target, capsys):
    with pto_inductor.target(target), pto_inductor.explain() as report:
        runpy.run_path(str(program))
    assert "is right" in capsys.readouterr().out
    assert [kernel.launches for kernel in report.kernels] == [1]
    assert not report.fallbacks


@pytest.mark.parametrize("target", ["sim", "cpu"])
def test_the_tutorials_model_trains_on_its_kernel(target, capsys):
    torch.compiler.reset()
    with pto_inductor.target(target), pto_inductor.explain() as report:
        runpy.run_path(str(TUTORIAL / "6_training.py"))
    assert "is right" in capsys.readouterr().out
    assert [kernel.launches for kernel in report.kernels if kernel.name == "relu_times"] == [40]


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_chinese_tutorial_has_the_same_code():
    assert snippets_of("writing-kernels.zh.md") == snippets_of("writing-kernels.md")


def test_every_snippet_of_the_tutorial_is_part_of_a_program():
    def lines(text):
        return "\n".join(line.strip() for line in text.strip().splitlines())

    programs = [lines(path.read_text()) for path in TUTORIAL.glob("*.py")]
    snippets = snippets_of("writing-kernels.md")
    assert snippets
    for snippet in snippets:
        assert any(lines(snippet) in program for program in programs), textwrap.shorten(snippet, 80)


def test_the_op_reference_and_the_stub_are_current():
    for path, text in runpy.run_path(str(DOCS / "generate.py"))["files"]().items():
        assert path.read_text(encoding="utf-8") == text, f"run docs/generate.py to update {path.name}"


def test_the_error_reference_has_every_error():
    page = (DOCS / "errors.md").read_text()
    kinds = [
        name
        for name, value in vars(errors).items()
        if isinstance(value, type) and issubclass(value, Exception)
    ]
    assert [name for name in kinds if f"`{name}`" not in page] == []
