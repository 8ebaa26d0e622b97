"""The Python in the README and the docs runs, and their links lead somewhere."""

import re

import pytest
from helpers import BACKEND, ROOT, code_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = [page for page in PAGES if page.name != "architecture.md"]
# The page on other tools is run among their tests.
WITH_CODE = [page for page in PAGES if code_of(page) and page.name != "tools.md"]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_runs_and_trains(page, tmp_path, monkeypatch, capsys):
    if page.name == "distribution.md" and BACKEND == "torch":
        pytest.skip("has code only for tensorflow and jax")
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), str(page), "exec"), {"__name__": "page"})
    assert "Epoch 1" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_a_page_opens_with_an_example(page):
    assert "```python" in page.read_text().partition("\n## ")[0]


def test_the_excerpts_of_the_language_model_are_those_of_the_script():
    script = (ROOT / "examples/language_model.py").read_text()
    lines = {line.partition("  #")[0].strip() for line in script.splitlines()}
    page = (ROOT / "docs/language-models.md").read_text()
    excerpts = "".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)).splitlines()
    assert len(excerpts) > 20
    assert [line for line in excerpts if line.strip() not in lines] == []


def test_ci_calls_the_test_command_of_the_readme():
    command = re.search(r"^.*-m pytest.*$", PAGES[0].read_text(), re.MULTILINE)[0]
    assert command in (ROOT / ".ci/run").read_text().splitlines()
