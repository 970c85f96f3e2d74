"""`latentcbf demo`: evaluate the pretrained policy and filter of a task."""

from dataclasses import replace

from latentcbf.models.checkpoint import PRETRAINED_DIRECTORY, FilterCheckpoint
from pipelines.commands.invocation import Invocation
from pipelines.commands.run import update_stages
from pipelines.errors import UsageError
from pipelines.stages.registry import create_run


def run_demo(invocation: Invocation) -> None:
    """Evaluate and report. If the run directory holds a run of its own, the outputs go to `demo/` in it."""
    config, directory = invocation.config, invocation.run_directory
    if not (PRETRAINED_DIRECTORY / config.task.name).exists():
        raise UsageError(f"the task {config.task.name} has no pretrained model: use `latentcbf run`")
    source, inputs = f"pretrained:{config.task.name}", config.external_inputs
    (image_size, _), *_ = FilterCheckpoint.load(source).spec.cameras.values()
    task = replace(config.task, arguments=config.task.arguments | {"image_size": image_size})
    inputs = replace(inputs, policy=inputs.policy or source, filter=inputs.filter or source, initial_filter=None)
    has_run = any((directory / name).exists() for name in ("policy", "filter", "episodes"))
    run = create_run(replace(config, task=task, external_inputs=inputs), directory / "demo" if has_run else directory)
    with update_stages(run):
        pass
