"""The examples in the README and the manual run, and print what they are shown to print."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from phsic_torch import read_pairs, sample_path
from tests.run_cli import run_cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)

pytestmark = pytest.mark.usefixtures("default_model")


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if PYTHON.search(text_of(p))], ids=lambda p: p.name
)
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in PYTHON.findall(text_of(page)):
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        assert not shown or printed == shown


def test_command_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(sample_path(), "pairs.tsv")
    Path("responses.txt").write_text("".join(f"{y}\n" for _, y in read_pairs("pairs.tsv")))
    commands = re.findall(r"^phsic (.*)", text_of(ROOT / "docs/cli.md"), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        result = run_cli(*shlex.split(command))
        assert result.code == 0, result.err


def anchors_of(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", text_of(page))
    assert [link for link in links if not leads_somewhere(page, link)] == []
