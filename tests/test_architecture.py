"""The rules of docs/architecture.md that a program can check."""

import ast
import re

import pytest
from helpers import ROOT, run_python

PACKAGE = ROOT / "kerasloop"
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
}
# From the bottom. A module's layer is that of the longest prefix that it has.
LAYERS = [
    ["utils/private", "checkpoint/schema"],
    ["_keras"],
    ["utils"],
    ["backend"],
    ["data"],
    ["updates"],
    ["mixin_state"],
    ["backend/shared"],
    ["backend/tensorflow", "backend/jax", "backend/torch", "callbacks", "diagnostics"],
    ["checkpoint"],
    ["arguments"],
    ["loop"],
    ["model"],
    ["mixing"],
    ["replacing", "rate_finder"],
    ["__init__"],
]


def layer(module):
    ranks = {prefix: rank for rank, prefixes in enumerate(LAYERS) for prefix in prefixes}
    return ranks[max(filter(module.startswith, ranks), key=len)]


def imported(nodes):
    """Yields each imported name as a path."""
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = getattr(node, "module", None)
            for alias in node.names:
                yield "/".join(filter(None, [parent, alias.name])).replace(".", "/")


def test_imports_point_down():
    upward = [
        (module, name)
        for module, tree in TREES.items()
        for name in imported(tree.body)
        if name.startswith("kerasloop/") and layer(name.partition("/")[2]) > layer(module)
    ]
    assert upward == []


def modules_importing(package):
    return {
        module
        for module, tree in TREES.items()
        if any(f"{name}/".startswith(f"{package}/") for name in imported(ast.walk(tree)))
    }


@pytest.mark.parametrize("name", ["tensorflow", "jax", "torch"])
def test_only_its_backend_and_its_source_import_a_library(name):
    def outside(modules):
        return {module for module in modules if not module.startswith(f"backend/{name}/")}

    assert outside(modules_importing(name)) == (
        {"data/tfdata.py", "data/tfdistributed.py", "callbacks/adapters/summaries.py"}
        if name == "tensorflow"
        else set()
    )
    assert outside(modules_importing(f"kerasloop/backend/{name}")) == {"backend/__init__.py"}


def test_only_the_top_asks_a_model_for_its_state_or_its_private_members():
    top = {"model.py", "mixing.py", "replacing.py", "rate_finder.py"}
    assert modules_importing("kerasloop/mixin_state/state_of") == top
    private = re.compile(r"model\._[a-z]")
    assert {m for m, tree in TREES.items() if private.search(ast.unparse(tree))} == {"_keras.py"}


def test_every_module_and_class_has_a_docstring():
    bare = [
        (module, getattr(node, "name", None))
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert bare == []


def test_the_files_and_names_on_the_page_exist():
    page = (ROOT / "docs/architecture.md").read_text().partition("## Checks")[0]
    source = "\n".join(map(ast.unparse, TREES.values()))
    quoted = re.findall(r"`([\w./]+)`", page)
    paths = [text for text in quoted if text.endswith((".py", "/"))]
    assert len(paths) > 20
    assert [
        path
        for path in paths
        if not any(ROOT.glob(f"[kt]*/**/{path}")) and not (ROOT / path).exists()
    ] == []
    words = {word for text in quoted if text not in paths for word in text.split(".")}
    assert words - set(re.findall(r"\w+", source)) - {""} == set()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_another_backend_trains_and_saves_without_tensorflow(tmp_path, backend):
    pytest.importorskip(backend)
    script = """
import sys
sys.modules["tensorflow"] = None
import helpers
model = helpers.two_layers(optimizer={"body": "sgd", "head": "sgd"})
history = model.fit_custom(*helpers.regression(), epochs=2, checkpoint=".", verbose=0)
print(history.history["loss"][1] < history.history["loss"][0])
"""
    assert run_python("-c", script, cwd=tmp_path, KERAS_BACKEND=backend) == "True\n"
