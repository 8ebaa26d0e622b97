"""Timing in turns, since the speed of a shared machine drifts."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class Ratio:
    """How many times faster, over the rounds."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, slow: list[float], fast: list[float]) -> "Ratio":
        ratios = [a / b for a, b in zip(slow, fast, strict=True)]
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        digits = 1 if self.median >= 10 else 2
        return f"{self.median:.{digits}f} ({self.low:.{digits}f}-{self.high:.{digits}f})"


def timed(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def in_turns(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Warms each call up once, and returns its seconds in each round."""
    seconds = [{name: timed(call) for name, call in calls.items()} for _ in range(rounds + 1)]
    return {name: [turn[name] for turn in seconds[1:]] for name in calls}


def table(*columns: str) -> None:
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def check_same_work(name: str, steps: list[int], losses: list[float]) -> None:
    """Orders of data and dropout masks differ, so the losses need only be alike."""
    if len(set(steps)) != 1 or not max(losses) - min(losses) <= 0.05 + 0.15 * max(losses):
        raise SystemExit(f"{name}: the sides made {steps} steps and reached the losses {losses}.")
