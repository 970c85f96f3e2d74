"""Measure each training stage's FLOP rate, relative to this machine's matrix-product rate. The run is only read.

python benchmarks/stages.py runs/bag task=bag
"""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from latentcbf.training import loop
from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config
from pipelines.engine.context import StageContext
from pipelines.engine.logger import MetricsLogger
from pipelines.engine.runner import execute_stage
from pipelines.stages.registry import create_run

STAGE_NAMES = ("policy", "vision", "world_model", "margin", "outcomes", "critic", "nominal_value", "progress")
COUNTED_UPDATE_COUNT, TIMED_UPDATE_COUNT = 20, 60


@dataclass
class MeasurementComplete(Exception):
    """Stops the stage, and carries the cost of one update."""

    flop_count: float
    seconds: float


def measure_updates(batches):
    """Yield `batches`. Count the FLOPs of the first updates, and time the next, with sampling and the optimiser."""
    with FlopCounterMode(display=False) as counter:
        counter.mod_tracker.__exit__()  # its hooks do not support the margin's gradient penalty
        for _ in range(COUNTED_UPDATE_COUNT):
            yield next(batches)
        counter.mod_tracker.__enter__()
    start_time = time.perf_counter()
    for _ in range(TIMED_UPDATE_COUNT):
        yield next(batches)
    seconds = (time.perf_counter() - start_time) / TIMED_UPDATE_COUNT
    raise MeasurementComplete(counter.get_total_flops() / COUNTED_UPDATE_COUNT, seconds)


class MeasuringTrainer(loop.Trainer):
    """Measures the first network that is trained for enough updates, and writes no checkpoint."""

    def __init__(self, **fields):
        super().__init__(**fields | {"checkpoint_directory": None})

    def train_network(self, network, compute_losses, batches, config, *arguments, **keywords):
        if config.steps > COUNTED_UPDATE_COUNT + TIMED_UPDATE_COUNT:
            batches = measure_updates(batches)
        super().train_network(network, compute_losses, batches, config, *arguments, **keywords)


def main(run_directory, *overrides):
    """Print the time of one update, and the relative FLOP rate, for each enabled stage."""
    matrix = torch.randn(1536, 1536)
    peak_rate = 2 * len(matrix) ** 3 / min(repeat(lambda: matrix @ matrix, number=1, repeat=10))
    print(f"Matrix products on {torch.get_num_threads()} threads: {peak_rate / 1e9:.0f} GFLOP/s")
    run = create_run(validate_config(compose_config([*overrides])), Path(run_directory))
    for name in filter(run.stages.__contains__, STAGE_NAMES):
        with TemporaryDirectory() as directory, patch("pipelines.engine.context.Trainer", MeasuringTrainer):
            run.logger = MetricsLogger(run.config, Path(directory))
            try:
                execute_stage(StageContext(run, run.stages[name], Path(directory)))
            except MeasurementComplete as update:
                relative_rate = update.flop_count / update.seconds / peak_rate
                print(f"{name:<14}{1e3 * update.seconds:6.1f} ms per update {relative_rate:5.0%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
