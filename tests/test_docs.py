"""The manual's snippets run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md")])
# Their snippets are parts of examples/tutorial, and are tested with those.
EXCERPTED = {"writing-kernels.md", "writing-kernels.zh.md"}


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if snippets(page) and page.name not in EXCERPTED],
    ids=lambda page: page.name,
)
def test_snippets_run(page, tmp_path, monkeypatch):
    """A page's snippets are one script, in a file, since a kernel is compiled from its source."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n\n".join(snippets(page)), encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py"), run_name="__main__")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
