"""The version of the checkpoint format, and all that brings an earlier one up to it."""

import csv
import io
from typing import Any

import keras

from kerasloop.callbacks.csv_logger import as_row
from kerasloop.updates.variables import metric_variables
from kerasloop.utils.codec import State

VERSION = 7  # Any change to what a part saves needs a new one, and a step in `migrated`.
OLD_DEBRIS = "kerasloop-partial"  # The folder that a kill may have left in version 1.


_MODEL_KEYS = {
    "model's weights": "weights",
    "model's layers": "layers",
    "frozen weights": "frozen",
    "optimizer names": "optimizer_names",
    "optimizers": "optimizers",
    "number of replicas": "replicas",
}
_OPTIMIZER_KEYS = {"optimizers' weights": "trained", "optimizers' state": "variables"}
_DATA_KEYS = {
    "batch size": "batch_size",
    "data length": "rows",
    "number of batches": "batches",
    "shuffle": "shuffle",
}
_CALLBACK_KEYS = {
    "_batches_seen_since_last_saving": "steps_since_save",
    "_last_batch_seen": "last_step",
    "_total_batches_seen": "train_steps",
    "_current_epoch": "epoch",
    "_global_train_batch": "train_steps",
    "_global_test_batch": "test_steps",
    "_ema_weights_in_model": "is_swapped",
}


def migrated(state: Any, version: int) -> State:
    steps = _from_version_1, _from_version_2, _from_version_3, _from_version_4, _from_version_5
    for step in [*steps, _from_version_6][version - 1 :]:
        state = step(state)
    return state


def _from_version_6(state: State) -> State:
    return state | {"updates": None}


def _from_version_5(state: State) -> State:
    state["extra_weights"]["shared"] = {}
    for worker in state["workers"]:
        _feed_from_version_5(worker["training"]["data"], state["data"], may_span=False)
        for inner in worker["validation"].values():
            _feed_from_version_5(inner["data"], {}, may_span=False)
    options = (state["settings"] or {}).get("optimizer_options", {})
    texts = (text for key, text in options.items() if key.startswith("`gradient_accumulation"))
    return state | {
        "replicas": state["model"].pop("replicas"),
        "accumulation": [int(text) if text.isdigit() else 1 for text in texts],
        "phase": {"trainable": [], "traced": None, "compiled": {}},
    }


def _feed_from_version_5(feed: State, signature: State, may_span: bool) -> None:
    feed |= {"row": None, "chunk_rows": None}
    if "rows" in signature:
        row, size = feed["index"] * signature["batch_size"], signature["batch_size"]
        feed |= {"row": row if may_span else min(row, signature["rows"]), "chunk_rows": size}
    for key, member in feed["members"].items():
        own = signature.get("members", {}).get(key, {})
        _feed_from_version_5(member, own, may_span=key not in feed["leaders"])


def _from_version_4(state: State) -> State:
    if settings := state["settings"]:
        weights = {"`class_weight`": settings["losses"].pop("`class_weight`")}
        settings |= {"other_options": weights, "layers": None, "steering": {}}
    for worker in state["workers"]:
        worker |= {"callback_attributes": {}, "layer_attributes": {}}
        for inner in [worker["training"], *worker["validation"].values()]:
            inner["is_announced"] = False
            _feed_from_version_4(inner["data"], state["backend"])
        _end_short_passes(worker["training"]["data"], state["data"])
    return state


def _feed_from_version_4(feed: State, backend: str) -> None:
    last = feed["last_pass"] = feed["last_pass"] | {"start": None}
    feed["cuts"] = [(last["number"], last["batches"])] * last.pop("is_cut")
    feed |= {"first_fingerprints": None, "uses_model": False, "rows_vary": False, "first_epoch": 0}
    # On PyTorch the source has its own stream of that generator, though it was listed here.
    feed["drawn_from"] = [name for name in feed["drawn_from"] if name != backend]
    for member in feed["members"].values():
        _feed_from_version_4(member, backend)


def _end_short_passes(feed: State, signature: State) -> None:
    """In a `Zip`, arrays that have just given a short batch go on with their next pass."""
    for key, member in feed["members"].items():
        own = signature["members"][key]
        if "rows" in own and key not in feed["leaders"]:
            full, short_rows = divmod(own["rows"], own["batch_size"])
            if short_rows and member["index"] > full:
                member |= {"passes": member["passes"] + 1, "index": 0}
        _end_short_passes(member, own)


def _from_version_3(state: State) -> State:
    return state | {"record": None}


def _from_version_2(state: State) -> State:
    for worker in state["workers"]:
        for inner in [worker["training"], *worker["validation"].values()]:
            inner["data"] |= {"members": {}, "leaders": []}
            inner["data"]["last_pass"] |= {"is_cut": False}
    return state


def _from_version_1(state: State) -> State:
    def signature(keys: dict[str, str]) -> Any:
        return {keys[key]: value for key, value in state["description"].items() if key in keys}

    return {
        "backend": "tensorflow",
        "model": signature(_MODEL_KEYS),
        "optimizers": signature(_OPTIMIZER_KEYS),
        "data": signature(_DATA_KEYS),
        "settings": None,
        "progress": state["progress"],
        "history": state["history"],
        "extra_weights": {"skipped": {}, "altered": state["altered_weights"]},
        "workers": list(map(_worker, state["workers"])),
    }


def _worker(worker: State) -> State:
    return {
        "variables": {
            f"ordered-{key}" if key.startswith("metric/") else key: values
            for key, values in worker["variables"].items()
        },
        "training": _inner_loop(worker["training"]),
        "validation": {name: _inner_loop(one) for name, one in worker["validation"].items()},
        "stock_callbacks": {label: _callback(c) for label, c in worker["stock_callbacks"].items()},
        "own_callbacks": worker["own_callbacks"],
        "generators": worker["generators"],
        "backend_state": {},
    }


def _inner_loop(inner: State) -> State:
    data, runner = inner["data"], inner["runner"]
    number = data["passes"] if data["index"] else max(data["passes"] - 1, 0)
    last_pass = {"number": number, "batches": data["index"], "origin": None}
    # Only late writers of version 1 gave `moves_chunks` and `short`.
    added = {"moves_chunks": False, "pass_origin": None, "read_seconds": None}
    return {
        "data": added | {"last_pass": last_pass} | data,
        "runner": runner | {"shapes": {"short": None} | runner["shapes"]},
        "logs": inner["logs"],
    }


def _callback(state: State) -> State:
    if "text" not in state:
        return {_CALLBACK_KEYS.get(key, key): value for key, value in state.items()}
    text = state["text"]  # A `CSVLogger`'s whole file.
    separator = text.removeprefix("epoch")[:1].strip("\r\n") or ","
    columns, *lines = [*filter(None, csv.reader(io.StringIO(text), delimiter=separator))] or [[]]
    rows = [as_row(columns, line) for line in lines]
    return {"columns": columns, "rows": rows, "without_journal": True}


def variables_of_version_1(metrics: list[keras.Metric]) -> State:
    """That knew the compiled metrics only by their order."""
    return {f"ordered-metric/{key}": one for key, one in metric_variables(metrics).items()}
