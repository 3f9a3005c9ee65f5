"""A model's metrics over a dataset."""

import threading
from contextlib import closing

from pullback.train.batches import evaluation_order, load_ahead
from pullback.train.datasets import Dataset
from pullback.train.position import Tally
from pullback.train.step import Stepper


def measure(
    stepper: Stepper, data: Dataset, size: int, stop_requested: threading.Event
) -> tuple[Tally, bool]:
    """The metrics of the first `size` examples, or of fewer and True if the processes must stop."""
    tally, order = Tally(), evaluation_order(size, stepper.settings.batch_size)
    prefetch = stepper.model.problem.prefetch
    with closing(load_ahead(data, order, stepper.evaluation_share, prefetch)) as batches:
        for batch in batches:
            reading = stepper.evaluate(batch, stop_requested.is_set())
            tally.add(reading.sums, batch.count)
            if reading.stop:
                return tally, True
    return tally, False
