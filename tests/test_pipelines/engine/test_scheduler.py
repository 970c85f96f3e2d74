"""Independent stages run concurrently when there is a second core."""

import json

from pipelines.config.loader import compose_config
from pipelines.config.schema import validate_config
from pipelines.distributed.devices import use_thread_count
from pipelines.engine.scheduler import group_independent_stages
from pipelines.stages.registry import create_run


def list_groups(directory, *overrides):
    stages = create_run(validate_config(compose_config([*overrides])), directory).stages.values()
    return [[stage.name for stage in group] for group in group_independent_stages([*stages]) if len(group) > 1]


def test_independent_stages_are_grouped(tmp_path):
    network_groups = [["margin", "outcomes"], ["critic", "nominal_value", "steering", "competence"]]
    assert list_groups(tmp_path, "task=bag") == [["policy", "play"], *network_groups]
    assert list_groups(tmp_path, "task=topple") == network_groups  # its exploration perturbs the policy
    (tmp_path / "episodes/play").mkdir(parents=True)
    (tmp_path / "episodes/play/stage.json").write_text(json.dumps({"inputs": {"policy": "0"}}))
    assert list_groups(tmp_path, "task=bag") == network_groups


def test_concurrent_stages_and_workers_write_the_same_outputs(run_stages, run_directory, tiny_run, monkeypatch):
    monkeypatch.setattr("pipelines.stages.features.MIN_EPISODES_PER_PROCESS", 1)
    paths = [f"{name}/weights.safetensors" for name in ("policy", "critic", "nominal_value")]
    paths += ["episodes/play/000003.npz", "features/train.safetensors"]
    for path in paths:
        (run_directory / path).unlink()
    with use_thread_count(2):
        assert run_stages("run") == ["policy", "features", "critic"]  # the output of the background is not captured
    for path in paths:
        assert (run_directory / path).read_bytes() == (tiny_run / path).read_bytes()


def test_an_error_in_the_background_process_is_reported(run_stages):
    with use_thread_count(2):
        error = run_stages("train-critic", "critic.fit.steps=2", "nominal_value.fit.learning_rate=1e30")
    assert "nominal_value.fit.learning_rate" in error
