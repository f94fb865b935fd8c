import ast
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = [(".", "phsic_torch"), ("kernels", "phsic_kernels"), ("streaming", "phsic_streaming")]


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
        ("streaming", ("phsic_torch",)),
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


def modules():
    """The syntax tree of each source file, by its import name."""
    for root, package in PACKAGES:
        for path in (ROOT / root / package).rglob("*.py"):
            name = ".".join(path.relative_to(ROOT / root).with_suffix("").parts)
            yield name.removesuffix(".__init__"), ast.parse(path.read_text(encoding="utf-8"))


def import_graph():
    """Imports inside functions and under TYPE_CHECKING count too."""
    trees = dict(modules())
    graph = {name: set() for name in trees}
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {member if member in trees else node.module for member in members}
            elif isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
    return {name: imported & trees.keys() for name, imported in graph.items()}


def test_no_modules_import_each_other_in_a_cycle():
    graph = import_graph()
    assert "phsic_torch.scoring.form" in graph["phsic_torch.scoring.scorer"]
    TopologicalSorter(graph).prepare()


def test_no_folders_import_each_other_in_a_cycle():
    def folder(name):
        return ".".join(name.split(".")[:2]) if name.startswith("phsic_torch") else None

    folders = defaultdict(set)
    for name, imported in import_graph().items():
        if folder(name):
            folders[folder(name)] |= set(map(folder, imported)) - {folder(name)}
    assert "phsic_torch.io" in folders["phsic_torch.data"]
    TopologicalSorter(folders).prepare()


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for _, tree in modules()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert names["KernelPMI"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def folder_of(module):
    """`phsic_torch.cli` for `phsic_torch.cli.app`. Each leaf package counts as one folder."""
    parts = module.split(".")
    is_inside = parts[0] == "phsic_torch" and (ROOT / Path(*parts[:2])).is_dir()
    return ".".join(parts[:2]) if is_inside else parts[0]


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def test_nothing_private_is_imported_across_folders():
    imports = [
        (name, node.module, alias.name)
        for name, tree in modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and folder_of(node.module) != folder_of(name)
        for alias in node.names
    ]
    assert ("phsic_torch.api", "phsic_torch.errors", "InputError") not in imports
    assert ("phsic_torch.api", "phsic_torch.io", "read_pairs") in imports
    assert [found for found in imports if is_private(found[2])] == []


FACTORIES = {"empty", "zeros", "ones", "full", "eye", "linspace", "rand", "randn", "tensor"}
INTEGER_FACTORIES = {"arange", "randint", "randperm", "triu_indices", "tril_indices"}


def test_every_new_tensor_names_its_device_and_dtype():
    """Otherwise the caller's defaults would decide them."""
    calls = [
        (name, node.lineno, node.func.attr, {keyword.arg for keyword in node.keywords})
        for name, tree in modules()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and ast.unparse(node.func.value) == "torch"
        and node.func.attr in FACTORIES | INTEGER_FACTORIES
    ]
    assert len(calls) > 50
    assert [
        (name, line)
        for name, line, factory, given in calls
        if None not in given
        and not given >= ({"device", "dtype"} if factory in FACTORIES else {"device"})
    ] == []
