"""Find and load the filter that a command acts on."""

from latentcbf.control.modes import MODES
from latentcbf.control.step import FilterStep
from latentcbf.models.checkpoint import PRETRAINED_DIRECTORY, FilterCheckpoint
from pipelines.commands.invocation import Invocation
from pipelines.errors import UsageError, wrap_usage_errors
from world_model.schema import serialize_config


def resolve_filter_source(invocation: Invocation) -> str:
    """Return `filter=`, or else the run's filter, or else the task's pretrained filter if there is no run."""
    config, directory = invocation.config, invocation.run_directory
    if config.external_inputs.filter or (directory / "filter").exists():
        return config.external_inputs.filter or str(directory / "filter")
    if (directory / "episodes").exists():
        raise UsageError(f"{directory} has no filter yet: complete it with `latentcbf run`, or give filter=")
    if not (PRETRAINED_DIRECTORY / config.task.name).exists():
        raise UsageError(f"{directory} has no filter: train one with `latentcbf run`, or give filter=")
    return f"pretrained:{config.task.name}"


def load_checkpoint(invocation: Invocation) -> FilterCheckpoint:
    """Load that filter, with the `filter.*` keys and the risk that the command line gives."""
    source, config = resolve_filter_source(invocation), invocation.config
    pairs = [override.partition("=")[::2] for override in invocation.overrides]
    keys = {key.removeprefix("filter.") for key, _ in pairs if key.startswith("filter.")}
    keys |= {"mode" for key, value in pairs if key == "filter" and value in MODES}
    keys |= {"delay"} if config.filter.delay is not None else set()
    checkpoint, settings = FilterCheckpoint.load(source), serialize_config(config.filter)
    with wrap_usage_errors():
        checkpoint = checkpoint.override_keys({key: settings[key] for key in keys})
        checkpoint = checkpoint.select_risk(config.external_inputs.risk)
        FilterStep.from_checkpoint(checkpoint)  # validates the settings against the networks
    print(f"Filter: {source}, in mode {checkpoint.config.mode}")
    return checkpoint
