import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports_of(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path, node.module or ""


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("kernels", ("phsic_torch", "phsic_streaming")),
        ("streaming", ("phsic_torch", "phsic_kernels")),
    ],
)
def test_the_leaf_packages_know_nothing_of_the_others(folder, forbidden):
    imports = list(imports_of(folder))
    assert imports
    assert [(path, name) for path, name in imports if name.startswith(forbidden)] == []
    assert not (ROOT / folder / "__init__.py").exists()  # it would shadow another project


def test_the_library_does_not_import_the_command_line():
    users = {path for path, name in imports_of("phsic_torch") if name.startswith("phsic_torch.cli")}
    assert {path.name for path in users if path.parent.name != "cli"} == {"__main__.py"}


def test_every_public_name_is_in_the_manual():
    import phsic_torch

    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in phsic_torch.__all__ if name not in manual] == []
