"""`latentcbf run`, and the commands that update a part of its stages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields

from latentcbf.data.declaration import ActionDeclaration
from latentcbf.data.files import write_json
from pipelines.commands.conclusion import print_results, report_early_stop, require_deployable
from pipelines.commands.import_dataset import import_dataset
from pipelines.commands.invocation import Invocation
from pipelines.commands.robot_declaration import apply_robot_settings, has_outdated_spec
from pipelines.config.saved_overrides import FILE_NAME, select_persistent_overrides
from pipelines.engine.run import Run
from pipelines.engine.runner import check_overrides_apply, open_run
from pipelines.engine.scheduler import run_stale_stages
from pipelines.errors import UsageError
from pipelines.evaluation.assessment import Assessment
from pipelines.stages.registry import create_run


def run_command(invocation: Invocation) -> None:
    """Update the stages of the command. `run` fails if the filter is not deployable.

    `latentcbf.train_filter` runs this function too, in a child process.
    """
    if invocation.config.source or invocation.config.labels:
        import_dataset(invocation)
    run = create_run(invocation.config, invocation.run_directory)
    with update_stages(run, invocation, invocation.command) as assessment:
        if assessment and invocation.command == "run":
            require_deployable(assessment, run)


@contextmanager
def update_stages(run: Run, invocation: Invocation | None = None, command: str = "run") -> Iterator[Assessment | None]:
    """Update the stages of `command`, and yield the assessment if they include one.

    The run remembers the overrides of `invocation`. The block holds the run's lock.
    """
    stages = [stage for stage in run.stages.values() if command in ("run", stage.command)]
    if not stages:
        raise UsageError(f"{command} has no stage to run with imported episodes, or with a given policy or filter")
    names = {stage.name for stage in stages}
    with open_run(run):
        overrides = invocation.overrides if invocation else []
        apply_robot_settings(run)
        if command != "run" and has_outdated_spec(run, overrides):  # the earlier stages depend on the specification
            all_stages = [*run.stages.values()]
            stages = all_stages[: all_stages.index(stages[-1]) + 1]
        check_overrides_apply(run, stages[0], {re.split("[.=]", override)[0] for override in overrides})
        if invocation:
            # An imported store keeps the declaration itself, so that a later import can correct it.
            declaration_keys = [f"robot.{field.name}" for field in fields(ActionDeclaration) if run.imported_store]
            persistent_overrides = select_persistent_overrides(invocation.effective_overrides, declaration_keys)
            write_json(run.directory / FILE_NAME, {"overrides": persistent_overrides})
        with report_early_stop(run) if "report" in names else nullcontext():
            run_stale_stages(run, stages)
        yield print_results(run, "report" in names) if {"evaluation", "report"} & names else None
