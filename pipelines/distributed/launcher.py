"""Start the ranks of a process group. Rank 0 runs the command, and the others wait for its requests.

The other ranks are child processes, or under SLURM the other tasks of the same `srun`. They meet through a file,
because the TCP rendezvous that Fabric's launcher uses listens on every network interface.
"""

import multiprocessing
import os
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from latentcbf.errors import TrainingValidationError
from pipelines.config.schema import TrainerConfig
from pipelines.distributed.devices import select_training_device
from pipelines.errors import UsageError

PROCESS_GROUP_TIMEOUT = timedelta(days=7)  # the other ranks wait while rank 0 runs the stages that are not distributed

RequestHandler = Callable[[Any, int], None]  # receives a request and the rank


def broadcast_object(value: Any = None) -> Any:
    """Return the `value` of rank 0 on every rank."""
    dist.broadcast_object_list(values := [value])
    return values[0]


def get_slurm_rank(config: TrainerConfig) -> int | None:
    """Return this process's rank if `srun` started several tasks, and otherwise None."""
    task_count = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if task_count == 1 and config.num_nodes > 1:
        raise UsageError(f"trainer.num_nodes={config.num_nodes} requires SLURM's srun, with one task for each device")
    if task_count not in (1, config.rank_count):
        raise UsageError(
            f"srun must start trainer.devices × trainer.num_nodes = {config.rank_count} tasks, got {task_count}"
        )
    return int(os.environ["SLURM_PROCID"]) if task_count > 1 else None


def get_rendezvous_path(run_directory: Path) -> Path:
    """Return a path that is the same for all tasks of one `srun`, and that no earlier attempt has used."""
    slurm_ids = [os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")]
    attempt_id = "-".join(slurm_ids) if "SLURM_STEP_NUM_TASKS" in os.environ else uuid.uuid4().hex
    (run_directory / ".work").mkdir(parents=True, exist_ok=True)
    return run_directory / ".work" / f"ranks-{attempt_id}"


def join_process_group(config: TrainerConfig, rank: int, rendezvous_path: Path) -> None:
    """Initialise the default process group. On a single node it uses only the loopback interface."""
    if config.num_nodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    store = dist.FileStore(str(rendezvous_path), config.rank_count)
    backend = "cpu:gloo,cuda:nccl" if select_training_device(config).type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=config.rank_count, timeout=PROCESS_GROUP_TIMEOUT
    )


def serve_requests(config: TrainerConfig, rank: int, rendezvous_path: Path, handle_request: RequestHandler) -> None:
    """Join the process group, and call `handle_request` for each object that rank 0 broadcasts, until it sends None."""
    with suppress(UsageError, TrainingValidationError, KeyboardInterrupt):  # rank 0 raises and reports the same errors
        join_process_group(config, rank, rendezvous_path)
        while request := broadcast_object():
            handle_request(request, rank)


@contextmanager
def launch_process_group(config: TrainerConfig, run_directory: Path, handle_request: RequestHandler) -> Iterator[None]:
    """On rank 0, start the other ranks and join them. They stop at the end of the block."""
    if config.rank_count == 1:
        yield
        return
    select_training_device(config)  # reports too few GPUs once, and not on every rank
    rendezvous_path, processes = get_rendezvous_path(run_directory), []
    if get_slurm_rank(config) is None:
        for rank in range(1, config.rank_count):
            arguments = config, rank, rendezvous_path, handle_request
            processes.append(
                multiprocessing.get_context("spawn").Process(target=serve_requests, args=arguments, daemon=True)
            )
            processes[-1].start()
    try:
        join_process_group(config, 0, rendezvous_path)
        yield
        broadcast_object(None)
        for process in processes:
            process.join()
    finally:
        for process in processes:
            process.kill()
        if dist.is_initialized():
            dist.destroy_process_group()
        rendezvous_path.unlink(missing_ok=True)
