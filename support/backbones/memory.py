"""When a GPU runs out of memory, do half as much at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from continual import Method
from data import Batch, Prediction


def in_halves(job: Callable[[slice], list[Any]], stop: int, start: int = 0) -> list[Any]:
    """`job` on the items start..stop. If even one item is too much, the error stands."""
    try:
        return job(slice(start, stop))
    except torch.OutOfMemoryError:
        if stop - start == 1:
            raise
    middle = (start + stop) // 2  # out here, the traceback no longer holds the failed try's tensors
    return in_halves(job, middle, start) + in_halves(job, stop, middle)


def spare_memory(method: Method) -> None:
    """Let a method's predictions halve their batch, as the trunk's passes do."""
    if method.model.device.type != "cpu":
        method.predict = partial(_predict, method.predict)  # type: ignore[method-assign]


def _predict(predict: Callable, batch: Batch, task: int, trunk: Any) -> list[Prediction]:
    def part(rows: slice) -> list[Prediction]:
        return predict(Batch(*(field[rows] for field in batch)), task, trunk)  # type: ignore[arg-type]

    return in_halves(part, len(batch.views))
