"""Cut work into batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batches(things: Iterable[T], full: int, size: Callable[[T], int] = lambda _: 1) -> Iterator[list[T]]:
    """Close each batch once its sizes add up to `full`."""
    batch: list[T] = []
    total = 0
    for thing in things:
        batch.append(thing)
        if (total := total + size(thing)) >= full:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
