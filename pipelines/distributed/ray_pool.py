"""Run jobs on Ray. The nodes share a file system, and a job writes its file atomically, so a retry is idempotent."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from pipelines.config.schema import Config
from pipelines.errors import UsageError

MAX_RETRIES = 5  # of a job whose worker process exited

_workers: dict[str, Callable] = {}


def connect_to_ray(config: Config) -> Any:
    """Return the `ray` module, connected to `ray.address` or to a new local instance."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if config.ray.address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every system, this keeps Ray to loopback
        os.environ.setdefault("RAY_worker_niceness", "0")  # by default, any other busy process starves them
    import ray

    if not ray.is_initialized() and config.ray.address:
        ray.init(config.ray.address, logging_level="ERROR")
    elif not ray.is_initialized():
        # Even with usage reporting off, Ray's API server asks the cloud metadata addresses where it is running.
        with patch("ray._private.node.Node.start_api_server"):
            core_count = config.workers or torch.get_num_threads()
            ray.init(
                "local", num_cpus=core_count, include_dashboard=False, object_store_memory=2**27, logging_level="ERROR"
            )
    return ray


def map_on_ray(make_worker: Callable, jobs: Sequence, config: Config, batch_size: int) -> Iterator:
    """Yield the result of each of `jobs`, in order. One Ray task runs `batch_size` jobs."""
    ray = connect_to_ray(config)
    setup = uuid.uuid4().hex, Path.cwd(), sys.path, ray.put(make_worker)
    task = ray.remote(num_cpus=1, max_retries=MAX_RETRIES)(_run_jobs)
    pending = [task.remote(*setup, jobs[start : start + batch_size]) for start in range(0, len(jobs), batch_size)]
    try:
        for results in pending:
            yield from ray.get(results)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise UsageError(f"a Ray job failed after its retries; the same command resumes: {error}") from error


def _run_jobs(
    key: str, working_directory: Path, import_paths: list[str], make_worker: Callable, jobs: Sequence
) -> list:
    if key not in _workers:
        os.chdir(working_directory)
        sys.path += [entry for entry in import_paths if entry not in sys.path]
        torch.set_num_threads(1)
        _workers.clear()
        _workers[key] = make_worker()
    return [*map(_workers[key], jobs)]
