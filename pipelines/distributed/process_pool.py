"""Run independent jobs on all cores, or on a Ray cluster."""

import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from pipelines.config.schema import Config
from pipelines.distributed.devices import configure_allocator, use_thread_count
from pipelines.distributed.fork_server import get_process_context
from pipelines.distributed.ray_pool import map_on_ray
from pipelines.errors import UsageError

Result = TypeVar("Result")

_worker: Any = None


def parallel_map(
    make_worker: Callable[[], Callable[[Any], Result]],
    jobs: Sequence,
    config: Config,
    name: str,
    min_jobs_per_process: int = 32,
) -> list[Result]:
    """Run one batch of `jobs`; see `open_worker_pool`."""
    with open_worker_pool(make_worker, len(jobs), config, name, min_jobs_per_process) as run_jobs:
        return run_jobs(jobs)


@contextmanager
def open_worker_pool(
    make_worker: Callable[[], Callable[[Any], Result]],
    job_count: int,
    config: Config,
    name: str,
    min_jobs_per_process: int = 32,
) -> Iterator[Callable[[Sequence], list[Result]]]:
    """Yield a function that runs a batch of jobs. Each process creates one worker, and keeps it between batches.

    A worker always has one thread, so that results do not depend on the number of workers. A process is started
    only for `min_jobs_per_process` of the expected `job_count` jobs, because fewer take less time than its start.
    """
    worker_count = min(config.workers or torch.get_num_threads(), job_count // min_jobs_per_process)
    get_worker, uses_pool = cache(make_worker), worker_count > 1 and config.parallel != "ray"

    def run_jobs(jobs: Sequence) -> list[Result]:
        bar_options = {"total": len(jobs), "desc": name, "leave": False}
        if not jobs:
            return []
        if config.parallel == "ray":
            return list(tqdm(map_on_ray(make_worker, jobs, config, -(-min_jobs_per_process // 4)), **bar_options))
        if pool:
            return list(tqdm(map(pickle.loads, pool.map(_run_job, jobs)), **bar_options))
        with use_thread_count(1):
            return list(tqdm(map(get_worker(), jobs), **bar_options))

    with open_process_pool(worker_count, make_worker) if uses_pool else nullcontext() as pool:
        yield run_jobs


@contextmanager
def open_process_pool(process_count: int, make_worker: Callable | None = None) -> Iterator[ProcessPoolExecutor]:
    """Yield a pool of single-threaded processes. They exit at once if the block raises, or this process is killed."""
    context = get_process_context()
    exit_reader, exit_writer = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(process_count, context, _initialize_worker, (make_worker, exit_reader))
    try:
        yield pool
        pool.shutdown()
    except BrokenProcessPool as error:
        raise UsageError(
            "a worker process exited unexpectedly; the same command resumes, and workers=1 shows the cause"
        ) from error
    finally:
        exit_writer.close()
        pool.shutdown(cancel_futures=True)
        exit_reader.close()


def _initialize_worker(make_worker: Callable | None, exit_reader: Connection) -> None:
    global _worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    threading.Thread(target=_exit_on_close, args=(exit_reader,), daemon=True).start()
    torch.set_num_threads(1)
    configure_allocator()
    _worker = make_worker and make_worker()


def _run_job(job: Any) -> bytes:
    """Return the pickled result. The pool's own pickler would keep a file descriptor open for each tensor."""
    return pickle.dumps(_worker(job))


def _exit_on_close(exit_reader: Connection) -> None:
    """A killed or failed run releases its lock, so its workers must stop writing."""
    wait([exit_reader])
    os._exit(1)
