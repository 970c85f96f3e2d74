"""Run a large batch in tiles, on as many threads as torch uses.

A tile's frames stay in the CPU's cache, and a robot that needs a correction makes only its tile run the solver.
"""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from math import ceil, prod

import numpy as np
import torch

from latentcbf.runtime.backend import Arrays, CompiledMethod
from world_model.spec import RobotSpec

MAX_TILE_SIZE = 16  # robots
MAX_TILE_ELEMENT_COUNT = 2**19  # of their observations


def compute_tile_size(batch_size: int, spec: RobotSpec) -> int:
    """Return the smallest size with which the fewest tiles cover `batch_size` robots."""
    element_count = sum(map(prod, spec.shapes.values()))
    max_size = min(MAX_TILE_SIZE, max(MAX_TILE_ELEMENT_COUNT // element_count, 1))
    return ceil(batch_size / ceil(batch_size / max_size))


@dataclass(frozen=True)
class TiledMethod:
    """Calls `method`, which takes `tile_size` robots, for `batch_size` robots. `row_names` have a row for each."""

    method: CompiledMethod
    row_names: Collection[str]
    tile_size: int
    batch_size: int

    def __call__(self, inputs: Arrays) -> list[np.ndarray]:
        first_rows = range(0, self.batch_size, self.tile_size)
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:  # ONNX Runtime releases the interpreter lock
            tiles = [*executor.map(partial(self._run_tile, inputs), first_rows)]
        return [np.concatenate(outputs) for outputs in zip(*tiles, strict=True)]

    def _run_tile(self, inputs: Arrays, first_row: int) -> list[np.ndarray]:
        start = min(first_row, self.batch_size - self.tile_size)  # the last tile can overlap the previous one
        rows = {name: inputs[name][start : start + self.tile_size] for name in self.row_names}
        return [output[first_row - start :] for output in self.method(inputs | rows)]
