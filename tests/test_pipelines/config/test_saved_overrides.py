"""A run directory remembers its overrides."""

import json

import pytest
import yaml

from pipelines.config.saved_overrides import merge_overrides, select_persistent_overrides
from pipelines.errors import UsageError

SAVED = ["size=tiny", "filter=switch", "critic.width=8", "critic.fit.steps=5"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], SAVED),
        (["filter.mode=qp"], [SAVED[0], *SAVED[2:], "filter.mode=qp"]),
        (["~critic", "seed=1"], [*SAVED[:2], "seed=1"]),
        (["~critic.width"], [*SAVED[:2], SAVED[3]]),
    ],
)
def test_given_overrides_replace_or_remove_saved_ones(given, expected):
    assert merge_overrides(SAVED, given) == expected


def test_removing_an_override_that_is_not_saved_is_an_error():
    with pytest.raises(UsageError, match="~crit must name an override"):
        merge_overrides(SAVED, ["~crit"])


def test_only_overrides_that_change_the_filter_are_saved_with_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.py").touch()
    transient = ["run_dir=a", "workers=2", "evaluate.seed=3", "filter=pretrained:bag", "labels=a.csv"]
    persistent = select_persistent_overrides([*transient, "policy=policy.py:act", "task=bag", "seed=1", "seed=2"])
    assert persistent == [f"policy={tmp_path / 'policy.py'}:act", "task=bag", "seed=2"]


def test_later_commands_use_the_overrides_until_they_are_removed(run_cli, run_directory):
    def read_settings(*overrides):
        return yaml.safe_load(run_cli("config", f"run_dir={run_directory}", *overrides))

    output = run_cli("train-margin", f"run_dir={run_directory}", "margin.width=4")
    assert "task=dubins size=tiny" in output and "margin: changed margin.width from 16 to 4" in output
    assert "margin: up to date" in run_cli("train-margin", f"run_dir={run_directory}")
    assert read_settings()["margin"]["width"] == 4 and read_settings("~margin.width")["margin"]["width"] == 16
    run_cli("train-margin", f"run_dir={run_directory}", "~margin.width")
    assert json.loads((run_directory / "overrides.json").read_text()) == {"overrides": ["task=dubins", "size=tiny"]}


def test_a_damaged_file_is_named(run_cli, tmp_path):
    (tmp_path / "overrides.json").write_text("[")
    assert "overrides.json is damaged" in run_cli("config", f"run_dir={tmp_path}", fails=True)
