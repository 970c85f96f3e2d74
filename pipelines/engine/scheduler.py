"""Run independent stages concurrently, because a small network's update gains little from a second thread."""

from collections.abc import Iterator, Sequence
from functools import partialmethod

import torch
from tqdm import tqdm

from pipelines.distributed.devices import select_training_device, use_thread_count
from pipelines.distributed.process_pool import open_process_pool
from pipelines.engine.run import Run
from pipelines.engine.runner import StageRequest, run_stage_if_stale
from pipelines.engine.stage import Stage


def run_stale_stages(run: Run, stages: Sequence[Stage]) -> None:
    """Update `stages`. The first stale stage of each group runs here, and the others in one background process."""
    for group in group_independent_stages(stages):
        stale_stages = [x for x in group if not run.is_current(x)] if len(group) > 1 and has_spare_core(run) else []
        if len(stale_stages) < 2:
            for stage in group:
                run_stage_if_stale(run, stage)
            continue
        thread_count, foreground_stage = torch.get_num_threads() // 2, stale_stages[0]
        requests = [StageRequest.from_run(run, stage) for stage in group if stage is not foreground_stage]
        with open_process_pool(1) as pool, use_thread_count(thread_count):
            background = pool.submit(run_background_stages, requests, thread_count)
            run_stage_if_stale(run, foreground_stage)
            background.result()


def group_independent_stages(stages: Sequence[Stage]) -> Iterator[list[Stage]]:
    """Split `stages` into consecutive groups in which none depends on another.

    Only a training stage starts a group of several, because a stage that runs episodes already uses every core.
    """
    group: list[Stage] = []
    for stage in stages:
        if group and (not group[0].is_accelerated or any(other.name in stage.dependencies for other in group)):
            yield group
            group = []
        group.append(stage)
    yield group


def has_spare_core(run: Run) -> bool:
    """Return whether `run` trains in one process on several local CPU cores, and logs only to files."""
    config = run.config
    is_local = config.parallel != "ray" and config.trainer.rank_count == 1 and not run.logger.wandb_run
    has_cores = torch.get_num_threads() > 1 and config.workers != 1
    return is_local and has_cores and select_training_device(config.trainer).type == "cpu"


def run_background_stages(requests: list[StageRequest], thread_count: int) -> None:
    """Update the stage of each of `requests` on `thread_count` threads, with no progress bar."""
    torch.set_num_threads(thread_count)
    tqdm.__init__ = partialmethod(tqdm.__init__, disable=True)  # it would overwrite that of the foreground stage
    for request in requests:
        run = request.create_run()
        run_stage_if_stale(run, run.stages[request.stage_name])
