"""The rules of docs/architecture.md that a program can check."""

import ast
import graphlib
import importlib
import inspect
import io
import mmap
import re

import pytest
from helpers import BACKEND, ROOT, run_python

PACKAGE = ROOT / "kerasloop"
PAGE = (ROOT / "docs/architecture.md").read_text()
TREES = {
    path.relative_to(ROOT).with_suffix("").as_posix().removesuffix("/__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}
# From the bottom. Each is a folder or a module at the top.
LAYERS = ["utils", "_keras", "_tf", "backend", "data", "updates", "mixin_state", "runners"]
LAYERS += ["diagnostics", "callbacks", "checkpoint", "arguments", "loop", "model", "mixing"]
LAYERS += ["replacing", "rate_finder", "kerasloop"]
LIBRARY_USERS = {
    "tensorflow": r"_tf|.*/(tensorflow|tf_\w+)|data/tfdata|callbacks/tools",
    "jax": r"(backend|runners)/jax(_\w+)?",
    "torch": r"(backend|runners)/torch(_\w+)?",
}


def imported(tree):
    """Yields each imported name as a path, also from inside functions and type checks."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0)
            for alias in node.names:
                parts = filter(None, [getattr(node, "module", None), alias.name])
                yield "/".join(parts).replace(".", "/")


def own_imports(tree):
    names = (name for name in imported(tree) if name.startswith("kerasloop/"))
    return {name if name in TREES else name.rpartition("/")[0] for name in names}


def test_no_import_cycle_is_left_even_through_functions():
    graph = {module: own_imports(tree) for module, tree in TREES.items()}
    assert "kerasloop/data/tfdata" in graph["kerasloop/data/opening"]  # Inside a function.
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(TREES)


def test_imports_point_down():
    def layer(module):
        return LAYERS.index(module.removeprefix("kerasloop/").partition("/")[0])

    pairs = ((module, other) for module, tree in TREES.items() for other in own_imports(tree))
    assert [(module, other) for module, other in pairs if layer(other) > layer(module)] == []


@pytest.mark.parametrize("library", LIBRARY_USERS)
def test_only_its_own_modules_import_a_backends_library(library):
    users = [
        module.removeprefix("kerasloop/")
        for module, tree in TREES.items()
        if any(name.partition("/")[0] == library for name in imported(tree))
    ]
    assert users
    assert [module for module in users if not re.fullmatch(LIBRARY_USERS[library], module)] == []


def test_only_the_top_asks_a_model_for_its_state_or_its_private_members():
    def modules_with(pattern):
        found = (m for m, tree in TREES.items() if re.search(pattern, ast.unparse(tree)))
        return {module.removeprefix("kerasloop/") for module in found}

    top = {"model", "mixing", "replacing", "rate_finder", "mixin_state"}
    assert (modules_with(r"\bstate_of\("), modules_with(r"model\._[a-z]")) == (top, {"_keras"})


def test_no_constructor_takes_more_than_five_positional_arguments():
    """`Update` is public, and programs may pass its seven so."""
    others = [pattern for name, pattern in LIBRARY_USERS.items() if name != BACKEND]
    counts = {}
    for path in TREES:
        if not any(re.fullmatch(one, path.removeprefix("kerasloop/")) for one in others):
            module = importlib.import_module(path.replace("/", "."))
            for name, cls in inspect.getmembers(module, inspect.isclass):
                is_ours = cls.__module__ == module.__name__
                if is_ours and not issubclass(cls, BaseException | mmap.mmap | io.BytesIO):
                    kinds = [one.kind for one in inspect.signature(cls).parameters.values()]
                    counts[name] = kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD)
    assert {name: count for name, count in counts.items() if count > 5} == {"Update": 7}


def test_no_object_of_ours_is_wired_up_by_assignment():
    """Only records are assigned to from outside, and the objects of other libraries."""
    records = {"progress", "keys", "state_of"}
    of_keras = {"model", "history", "inner", "board", "optimizer", "unwrapped", "trackers"}
    of_others = {"operation", "extended", "graph", "options", "parameter", "bar", "_bar", "error"}
    owners = {
        re.split(r"[(\[]", ast.unparse(node.value))[0].rpartition(".")[2]
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    assert owners == {"self"} | records | of_keras | of_others


def test_every_module_and_class_has_a_docstring():
    bare = [
        (module, getattr(node, "name", None))
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Module | ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert bare == []


def test_the_page_is_short_and_its_files_and_names_exist():
    glossary = PAGE.partition("## Glossary")[2].partition("\n## ")[0]
    assert len(PAGE.split()) < 1500
    assert 0 < glossary.count("\n| ") - 2 <= 12
    source = "\n".join(map(ast.unparse, TREES.values()))
    quoted = re.findall(r"`([\w./]+)`", PAGE)
    paths = [text for text in quoted if "/" in text or text.endswith(".py")]
    assert len(paths) > 20
    assert [p for p in paths if not ((PACKAGE / p).exists() or (ROOT / p).exists())] == []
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
