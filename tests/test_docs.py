"""The Python in the README, the manual and the docstrings runs, and their links lead somewhere."""

import inspect
import re

import keras
import numpy as np
import pytest
from helpers import ROOT, code_of
from matplotlib import pyplot

import kerasloop

MANUAL = sorted((ROOT / "docs").glob("*.md"))
README = ROOT / "README.md"
# The page on other tools is run among their tests.
WITH_CODE = [page for page in [README, *MANUAL] if code_of(page) and page.name != "tools.md"]
PUBLIC = [
    value
    for module in (kerasloop, kerasloop.callbacks)
    for name in module.__all__
    if callable(value := getattr(module, name))
]
METHODS = {
    kerasloop.CustomFitModel: "compile fit_custom evaluate_custom train_step test_step",
    kerasloop.Checkpoint: "steps restore",
}


def with_methods(public):
    return [public, *(getattr(public, name) for name in METHODS.get(public, "").split())]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_runs_and_trains(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), str(page), "exec"), {"__name__": "page"})
    pyplot.close("all")
    assert "Epoch 1" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:example")
@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_the_example_of_a_public_name_runs(public, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for one in with_methods(public):
        (example,) = re.findall(r"Example:\n\n```python\n(.*?)```", inspect.getdoc(one), re.DOTALL)
        assert one.__name__ in example
        names = {"__name__": "example", "keras": keras, "kerasloop": kerasloop, "np": np}
        exec(compile(example, one.__qualname__, "exec"), names)
    pyplot.close("all")


@pytest.mark.parametrize("public", PUBLIC, ids=lambda public: public.__name__)
def test_a_public_name_is_in_the_readme_and_documents_its_arguments(public):
    assert re.search(rf"`(callbacks\.)?{public.__name__}`", README.read_text())
    for one in with_methods(public):
        section = inspect.getdoc(one).partition("Args:\n")[2].partition("\n\n")[0]
        parameters = [name for name in inspect.signature(one).parameters if name != "self"]
        assert re.findall(r"^    \**(\w+): ", section, re.MULTILINE) == parameters


@pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *MANUAL], ids=lambda page: page.name
)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_a_page_opens_with_a_task_and_its_code(page):
    _, task, code, *_ = page.read_text().split("\n\n")
    assert re.search(r"(^|\. )(To|If) ", task)
    assert code.startswith("```")
    assert f"(docs/{page.name})" in README.read_text()


def test_the_manual_can_be_read_in_an_hour():
    assert len(MANUAL) <= 12
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 14_000
    assert len((ROOT / "docs/differences.md").read_text().splitlines()) <= 45  # One screen.


def test_the_readme_lists_every_example():
    scripts = {path.name for path in (ROOT / "examples").glob("*.py")} - {"digits.py"}
    assert set(re.findall(r"^\| `(\w+\.py)`", README.read_text(), re.MULTILINE)) == scripts


def test_the_excerpts_of_the_language_model_are_those_of_the_script():
    script = (ROOT / "examples/language_model.py").read_text()
    lines = {line.strip() for line in script.splitlines()}
    page = (ROOT / "docs/tools.md").read_text()
    excerpts = "".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)).splitlines()
    assert excerpts
    assert [line for line in excerpts if line.strip() not in lines] == []


def test_ci_calls_the_test_command_of_the_readme():
    command = re.search(r"^.*-m pytest.*$", README.read_text(), re.MULTILINE)[0]
    assert command in (ROOT / ".ci/run").read_text().splitlines()
