"""Hands a stream of batches to fit() so that Keras takes each exactly once, in order.

A generator will not do: Keras peeks at it and prefetches from it, and then drops or repeats those
batches whenever it starts over, as it does for each validation. So Keras gets something that really
can start over.
"""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable

from horovod.spark.common._batches import endless


def feed(
    keras: Any,
    source: Callable[[], Iterable[Any]],
    prepare: Callable[[Mapping[str, Any]], tuple[Any, ...]],
    count: int,
    what: str,
) -> Any:
    """`count` batches. `prepare` turns those that are dicts by column into what fit() takes."""

    def batches() -> Iterator[Any]:
        for batch in itertools.islice(endless(source, what), count):
            yield prepare(batch) if isinstance(batch, Mapping) else batch

    if keras.backend.backend() != "tensorflow":
        return _sequence(keras, batches, count)
    tf = sys.modules["tensorflow"]
    given = source()
    if isinstance(given, tf.data.Dataset) and isinstance(given.element_spec, tuple):
        return given.repeat()

    def specification(example: Any) -> Any:
        tensor = tf.convert_to_tensor(example)
        return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)

    signature = tf.nest.map_structure(specification, next(batches()))
    return tf.data.Dataset.from_generator(batches, output_signature=signature).prefetch(2)


def _sequence(keras: Any, batches: Callable[[], Iterator[Any]], count: int) -> Any:
    lock = threading.Lock()
    stream, position = batches(), 0

    def item(self: Any, index: int) -> Any:
        nonlocal stream, position
        with lock:
            if index < position:
                stream, position = batches(), 0
            batch = next(itertools.islice(stream, index - position, None))
            position = index + 1
            return batch

    members = {"__getitem__": item, "__len__": lambda self: count}
    return type("Batches", (keras.utils.PyDataset,), members)()
