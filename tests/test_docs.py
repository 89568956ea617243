"""Runs the Python blocks of each page, in order and in one namespace.

A block after `<!-- needs: npu -->` runs in the tests of that back end, and likewise for `clients`.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- needs: (\w+) -->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page, needs=""):
    """Each is padded with empty lines, so that a traceback points into the page."""
    text = page.read_text()
    return [
        compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec")
        for block in BLOCK.finditer(text)
        if (block[1] or "") == needs
    ]


def run(page, needs=""):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, needs):
        exec(block, namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_snippet_has_a_runner_and_every_link_a_target(page):
    text = page.read_text()
    assert sum(len(blocks(page, needs)) for needs in ("", "npu", "clients")) == text.count("```python")
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists()
