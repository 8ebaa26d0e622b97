"""DistilGPT2 with LoRA, fine-tuned on a mixture of Python's manual and Python's own code."""

import argparse
import inspect
import pathlib
from pydoc_data import topics

import grain
import keras
import keras_hub
import numpy as np

import kerasloop

BATCH_SIZE, ACCUMULATION, LENGTH = 4, 4, 24


def corpora() -> dict[str, list[str]]:
    """Returns the distinct lines of two texts that come with Python, in a fixed random order."""
    texts = {"prose": "\n".join(topics.topics.values()), "code": inspect.getsource(argparse)}
    found = {}
    for name, text in texts.items():
        lines = sorted({line.strip() for line in text.splitlines() if len(line.split()) > 2})
        found[name] = np.random.default_rng(0).permutation(lines).tolist()
    return found


def tokenized(preprocessor: keras.Layer, lines: list[str]) -> tuple:
    """Returns the inputs, the next tokens, and weights that are 0 where a line is padded."""
    return keras.tree.map_structure(keras.ops.convert_to_numpy, preprocessor(lines))


def shuffled(examples: tuple) -> grain.MapDataset:
    rows = grain.MapDataset.range(len(examples[1])).shuffle(0).repeat()
    return rows.map(lambda row: keras.tree.map_structure(lambda array: array[row], examples))


def perplexity_by_hand(task: keras_hub.models.CausalLM, examples: tuple) -> float:
    """Works in NumPy, on the predictions for the real tokens alone."""
    x, targets, is_real = examples
    logits = keras.ops.convert_to_numpy(task(x))[is_real].astype("float64")
    chosen = logits[np.arange(len(logits)), targets[is_real]]
    return float(np.exp(np.mean(np.logaddexp.reduce(logits, axis=-1) - chosen)))


def main(
    folder: pathlib.Path = pathlib.Path("runs/language_model"), updates: int = 40, held: int = 30
) -> keras_hub.models.CausalLM:
    keras.utils.set_random_seed(0)
    task = keras_hub.models.GPT2CausalLM.from_preset("hf://distilbert/distilgpt2")
    task.backbone.enable_lora(rank=4)

    preprocessor, task.preprocessor = task.preprocessor, None  # Each line is tokenized only once.
    preprocessor.sequence_length = LENGTH
    sets, parts = {}, []
    for name, lines in corpora().items():
        sets[name] = tokenized(preprocessor, lines[:held])
        parts.append(shuffled(tokenized(preprocessor, lines[held : held + 1000])))
    mixture = grain.MapDataset.mix(parts, weights=[0.7, 0.3]).batch(BATCH_SIZE)

    steps = updates * ACCUMULATION  # A schedule counts batches, and so does `max_steps`.
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 10, alpha=0.1, warmup_target=3e-3, warmup_steps=steps // 10
    )
    optimizer = keras.optimizers.AdamW(
        rate, global_clipnorm=1.0, gradient_accumulation_steps=ACCUMULATION
    )
    # KerasHub's default loss divides by all positions. This one divides by the real tokens.
    loss = keras.losses.SparseCategoricalCrossentropy(
        from_logits=True, reduction="mean_with_sample_weight"
    )
    kerasloop.mix_in(task).compile(optimizer, loss)

    history = task.fit_custom(
        mixture,
        batch_size=BATCH_SIZE,
        steps_per_epoch=steps // 2,
        max_steps=steps,
        validation_data=sets,
        checkpoint=kerasloop.Checkpoint(folder / "checkpoints", every_seconds=60),
    )
    task.backbone.save_lora_weights(folder / "adapter.lora.h5")

    for name, examples in sets.items():
        first, last = np.exp(history.history[f"val_{name}_loss"])
        by_hand = perplexity_by_hand(task, examples)
        print(f"Perplexity on {name}: {first:.2f} halfway, {last:.2f} now, {by_hand:.2f} by hand")
    return task


if __name__ == "__main__":
    main()
