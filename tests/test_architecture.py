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
    ["backend/tensorflow", "callbacks", "diagnostics"],
    ["checkpoint"],
    ["arguments"],
    ["loop"],
    ["model"],
    ["mixing"],
    ["replacing"],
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


def test_only_its_backend_and_its_source_import_tensorflow():
    def outside(modules):
        return {module for module in modules if not module.startswith("backend/tensorflow/")}

    assert outside(modules_importing("tensorflow")) == {"data/tfdata.py"}
    assert outside(modules_importing("kerasloop/backend/tensorflow")) == {"backend/__init__.py"}


def test_only_the_top_asks_a_model_for_its_state_or_its_private_members():
    top = {"model.py", "mixing.py", "replacing.py"}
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


WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None\n"


@pytest.mark.slow
def test_without_tensorflow_the_package_imports_and_leaves_fit_working():
    pytest.importorskip("jax")
    script = """
import kerasloop, helpers
model = helpers.two_layers()
losses = model.fit(*helpers.regression(), epochs=2, verbose=0).history["loss"]
print(losses[1] < losses[0], isinstance(model, kerasloop.CustomFitModel))
"""
    assert run_python("-c", WITHOUT_TENSORFLOW + script, KERAS_BACKEND="jax") == "True True\n"


@pytest.mark.slow
def test_without_tensorflow_the_tests_of_the_loop_load():
    pytest.importorskip("jax")
    script = WITHOUT_TENSORFLOW + "import pytest; sys.exit(pytest.main(sys.argv[1:]))"
    folders = [f"tests/{name}" for name in ("loop", "callbacks", "checkpoint", "diagnostics")]
    output = run_python(
        "-c", script, "--collect-only", "-q", *folders, cwd=ROOT, KERAS_BACKEND="jax"
    )
    assert "tests/loop/test_resume.py::" in output
