"""What a notebook holds after it has run."""

import re

import nbclient
import nbformat
import pytest

CELLS = {
    "setup": """
import keras, kerasloop, numpy as np
x = np.ones((64, 3))
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
kerasloop.mix_in(model).compile("sgd", "mse")
""",
    "train": "history = model.fit_custom(x, x[:, :1], 2, 3, validation_data={'a': (x, x[:, :1])})",
    "plot": "kerasloop.plot_history(history)",
    "assigned": "figure = kerasloop.plot_history(history)",
    "saved": "kerasloop.plot_history(history).savefig('history.png')",
    "not last": "kerasloop.plot_history(history)\nprint('done')",
    "fit": "model.fit(x[:, :2], x[:, :1], verbose=0)",
    "fit_custom": "model.fit_custom(x[:, :2], x[:, :1], verbose=0)",
    "unfiltered": "keras.config.disable_traceback_filtering()\nmodel.fit_custom(x[:, :2], x)",
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MPLBACKEND")  # So that the kernel draws inline, as it does for users.
        patch.chdir(tmp_path_factory.mktemp("notebook"))
        nbclient.NotebookClient(notebook, allow_errors=True, kernel_name="python3").execute()
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def as_shown(text):
    """Returns the lines that are left when each carriage return has been obeyed."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return list(filter(None, lines))


def test_it_holds_one_line_an_epoch(outputs):
    assert {output.name for output in outputs["train"]} == {"stdout"}
    lines = as_shown("".join(output.text for output in outputs["train"]))
    pattern = r"Epoch (\d)/3 - 32 steps - \S+ - loss: \S+ - val_a_loss: \S+"
    assert [re.fullmatch(pattern, line)[1] for line in lines] == ["1", "2", "3"]


@pytest.mark.parametrize("cell", ["plot", "assigned", "saved", "not last"])
def test_it_holds_one_picture(outputs, cell):
    assert sum("image/png" in output.get("data", {}) for output in outputs[cell]) == 1


def test_a_traceback_is_no_longer_than_that_of_fit(outputs):
    fit, filtered, whole = (
        "\n".join(outputs[cell][-1].traceback) for cell in ("fit", "fit_custom", "unfiltered")
    )
    assert "shape" in filtered
    assert filtered.count("\n") <= fit.count("\n") + 1  # The note that names the batch.
    assert ("trainer.py" in filtered, "trainer.py" in whole) == (False, True)
