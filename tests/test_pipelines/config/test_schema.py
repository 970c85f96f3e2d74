"""The presets in conf/."""

import pytest

from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config


@pytest.mark.parametrize("task", ["bag", "clutter", "dubins"])
@pytest.mark.parametrize("size", ["tiny", "cpu", "paper"])
def test_every_preset_is_valid(task, size):
    assert validate_config(compose_config([f"task={task}", f"size={size}", "filter=switch"])).filter.mode == "switch"


@pytest.mark.parametrize("task", ["bag", "dubins"])
def test_every_variant_is_valid(task):
    config = validate_config(compose_config([f"task={task}"]))
    for variant in config.reproduce.variants.values():
        assert validate_config(compose_config([f"task={task}", *variant.overrides])) != config
