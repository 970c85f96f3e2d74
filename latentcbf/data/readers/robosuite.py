"""Read the controller settings that a robomimic file records for its robosuite environment."""

import json

from world_model.spec import ActionKind

ARM_SIZES = {"OSC_POSE": 6, "IK_POSE": 6, "OSC_POSITION": 3, "JOINT_POSITION": 7, "JOINT_VELOCITY": 7}


def parse_environment_arguments(text: str | bytes) -> tuple[list[ActionKind], float | None]:
    """Return the action kinds of one arm and its gripper, and the control rate in Hz, from the JSON `env_args`.

    The kinds are empty and the rate is None where `text` does not define them.
    """
    try:
        arguments = json.loads(text)["env_kwargs"]
        rate = float(arguments.get("control_freq") or 0) or None
        configs = arguments.get("controller_configs") or {}
        configs = configs if isinstance(configs, list) else [configs]
        parts = [part for config in configs for part in config.get("body_parts", {"arm": config}).values()]
        layouts = {_parse_controller(part) for part in parts}
    except (ValueError, TypeError, KeyError, AttributeError):
        return [], None
    return [*layouts.pop()] if len(layouts) == 1 else [], rate


def _parse_controller(config: dict) -> tuple[ActionKind, ...]:
    if config.get("type") not in ARM_SIZES:
        return ()
    is_absolute = config.get("input_type") == "absolute" or config.get("control_delta") is False
    kind: ActionKind = "target" if is_absolute and config["type"] != "JOINT_VELOCITY" else "velocity"
    return (*[kind] * ARM_SIZES[config["type"]], "binary")
