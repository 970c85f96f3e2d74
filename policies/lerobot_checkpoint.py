"""Load a LeRobot checkpoint with lerobot's own loaders, offline and without running code from it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PROCESSOR_FILENAMES = ("policy_preprocessor.json", "policy_postprocessor.json")


def load_model(directory: Path) -> Any:
    """Return the `PreTrainedPolicy` in `directory`. Every weight must be in the checkpoint."""
    validate_processor_files(directory)
    if (directory / "adapter_config.json").exists():
        raise ValueError(f"{directory} must contain a whole model, got a PEFT adapter: merge it into its base model")
    with wrap_loading(directory):
        from lerobot.configs.policies import PreTrainedConfig
        from lerobot.policies.factory import get_policy_class
        from lerobot.utils.import_utils import register_third_party_plugins

        register_third_party_plugins()  # installed packages that define policy types
        config = PreTrainedConfig.from_pretrained(directory)
        if hasattr(config, "pretrained_backbone_weights"):
            config.pretrained_backbone_weights = None  # the checkpoint includes them; skip the ImageNet download
        return get_policy_class(config.type).from_pretrained(directory, config=config, strict=True)


def load_processors(directory: Path, config: Any) -> tuple[Any, Any]:
    """Return the preprocessor and the postprocessor in `directory`, for the policy of `config`."""
    with wrap_loading(directory):
        from lerobot.policies.factory import make_pre_post_processors

        overrides = {"device_processor": {"device": config.device}}
        preprocessor, postprocessor = make_pre_post_processors(config, str(directory), preprocessor_overrides=overrides)
    validate_statistics(directory, preprocessor.steps, config.input_features, config.normalization_mapping)
    validate_statistics(directory, postprocessor.steps, config.output_features, config.normalization_mapping)
    return preprocessor, postprocessor


@contextmanager
def wrap_loading(directory: Path) -> Iterator[None]:
    """Re-raise lerobot's errors as `ValueError`. The Hugging Face Hub is offline unless `HF_HUB_OFFLINE` is set."""
    from huggingface_hub import constants

    was_offline = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = was_offline or "HF_HUB_OFFLINE" not in os.environ
    try:
        yield
    except Exception as error:
        message = " ".join(str(error).split())[:400]
        if isinstance(error, ImportError):
            raise ValueError(
                f"lerobot must be installed, with the extra of the policy's type, to load {directory}: {message}"
            ) from error
        hint = " (HF_HUB_OFFLINE=0 allows a download)" if "huggingface.co" in message or "offline" in message else ""
        raise ValueError(f"lerobot cannot load {directory}: {type(error).__name__}: {message}{hint}") from error
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def validate_processor_files(directory: Path) -> None:
    """Raise ValueError if a processor file in `directory` is missing or has a step without a `registry_name`."""
    for path in (directory / name for name in PROCESSOR_FILENAMES):
        if not path.exists():
            raise ValueError(f"{directory} must contain {path.name}: run lerobot's migrate_policy_normalization on it")
        for step in json.loads(path.read_text("utf-8"))["steps"]:
            if "registry_name" not in step:  # lerobot would import and instantiate the named class
                raise ValueError(
                    f"each step in {path} must have a registry_name, got class {step.get('class')!r}: "
                    "loading a checkpoint runs no code from it"
                )


def validate_statistics(directory: Path, steps: list, features: dict[str, Any], modes: dict[str, Any]) -> None:
    """Raise ValueError if the processor `steps` lack the statistics of one of `features` that `modes` normalises.

    Without this check, lerobot would silently leave the feature unnormalised.
    """
    normalizers = [step for step in steps if hasattr(step, "norm_map")]
    if not normalizers and any(step.state_dict() for step in steps):
        return  # the policy type has a normaliser of its own
    keys_with_statistics = [key for step in normalizers for key in step.stats or {}]
    for key, feature in features.items():
        feature_modes = [step.norm_map.get(feature.type) for step in normalizers] or [modes.get(feature.type)]
        if key not in keys_with_statistics and any(mode not in (None, "IDENTITY") for mode in feature_modes):
            raise ValueError(
                f"{directory} must contain normalization statistics for {key!r}, got keys {keys_with_statistics}"
            )
