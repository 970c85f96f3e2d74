"""Measure the wall time of calls, for the latencies in evaluations and in benchmarks."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class Timer:
    """Records each measured call in `durations`, and their sum in `total_seconds`. Both are in seconds."""

    def __init__(self) -> None:
        self.durations: list[float] = []
        self.total_seconds = 0.0

    def measure_call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`, and record its duration."""
        start_time = time.perf_counter()
        result = function(*arguments)
        self.durations.append(time.perf_counter() - start_time)
        self.total_seconds += self.durations[-1]
        return result
