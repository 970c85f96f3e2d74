"""Apply the `robot.*` settings of a command to a run that already has episodes."""

import json

from latentcbf.data.columns import get_observation_key
from latentcbf.data.declaration import ActionDeclaration
from latentcbf.data.imported_store import ImportedEpisodeStore
from latentcbf.data.spec_inference import RobotConfig, convert_to_list
from pipelines.engine.run import Run
from pipelines.errors import UsageError
from pipelines.stages.split import SPEC_FILE_NAME
from world_model.schema import serialize_config
from world_model.spec import RobotSpec


def apply_robot_settings(run: Run) -> None:
    """Record the declaration of `run` in its imported store, and decide the action kinds that are still pending."""
    config, store = run.config, run.imported_store
    if store is None:
        return
    if config.external_inputs.filter:
        return check_filter_kinds(config.robot, run.load_filter().spec)
    if not config.task.env:
        _check_source_keys(config.robot, store.spec)
    store.update_declaration(ActionDeclaration.from_config(config.robot))
    run.imported_store = ImportedEpisodeStore(store.directory)
    vars(run).pop("external_fingerprints", None)


def check_filter_kinds(robot: RobotConfig, spec: RobotSpec) -> None:
    """Raise `UsageError` if `robot` contradicts the action kinds in `spec`, which a filter was trained with."""
    binary = spec.binary_actions if robot.binary is None else robot.binary
    absolute = robot.resolve_absolute_dimensions(spec.action_size, binary, spec.absolute_actions)
    if (set(absolute), set(binary)) != (set(spec.absolute_actions), set(spec.binary_actions)):
        raise UsageError(
            f"robot.absolute and robot.binary must be the given filter's {spec.absolute_actions} and "
            f"{spec.binary_actions}, got {absolute} and {binary}: train a new filter with `latentcbf run`"
        )


def has_outdated_spec(run: Run, overrides: list[str]) -> bool:
    """Return whether a stage of `run` was computed for another robot specification than the present one."""
    if run.imported_store is None:
        manifests = (run.read_manifest(name) for name, stage in run.stages.items() if "robot" in stage.settings)
        is_declared, robot = any(key.startswith("robot.") for key in overrides), serialize_config(run.config.robot)
        return is_declared and any(manifest and manifest["settings"]["robot"] != robot for manifest in manifests)
    if run.read_manifest("split") is None or run.is_current(run.stages["split"]):
        return False
    path, spec = run.get_directory("split") / SPEC_FILE_NAME, run.imported_store.fit_training_spec()
    return not path.exists() or json.loads(path.read_text("utf-8")) != serialize_config(spec)


def _check_source_keys(robot: RobotConfig, spec: RobotSpec) -> None:
    """Raise `UsageError` if `robot` selects other columns than those that were imported."""
    camera_keys = [key for name in spec.cameras for key in spec.source_keys.get(name, [name])]
    proprio_keys = spec.source_keys.get("proprio", ["proprio"] if spec.proprio_size else [])
    for setting, keys, expected in ("cameras", robot.cameras, camera_keys), ("proprio", robot.proprio, proprio_keys):
        if keys is not None and {get_observation_key(key) for key in convert_to_list(keys)} != set(expected):
            raise UsageError(
                f"robot.{setting} must be the imported {expected}, got {keys}: import the source into another run_dir"
            )
