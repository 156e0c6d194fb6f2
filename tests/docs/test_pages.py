"""Runs the ```python blocks of the README and of each page under docs/, as one script a page."""

import re
import runpy
from pathlib import Path

import pytest

import rooftile as rt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


def script_of(text):
    """The page's code, with each line where it stands in the page, so tracebacks give its line."""
    lines = [""] * (text.count("\n") + 1)
    for block in BLOCK.finditer(text):
        first = text.count("\n", 0, block.start(2))
        code = [line.removeprefix(block[1]) for line in block[2].splitlines()]
        lines[first : first + len(code)] = code
    return "\n".join(lines)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text()], ids=name_of)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    text = page.read_text()
    assert len(BLOCK.findall(text)) == text.count("```python"), "a block is not closed"
    script = tmp_path / f"{page.stem}_md.py"  # a real file, since kernels are compiled from source
    script.write_text(script_of(text))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


def test_a_script_keeps_the_pages_lines_and_leaves_out_fragments():
    page = "Text\n```python\na = 1\n```\n```py\nb\n```\n- Item\n  ```python\n  c = a\n  ```\n"
    found = {n: line for n, line in enumerate(script_of(page).splitlines(), 1) if line}
    assert found == {3: "a = 1", 10: "c = a"}


def test_the_language_reference_has_every_public_name():
    named = set(re.findall(r"\brt\.(\w+)", (ROOT / "docs/language.md").read_text()))
    assert named == set(rt.__all__)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, section in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if section:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
