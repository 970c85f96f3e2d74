"""The help text and the error messages of the command line."""

import errno
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pipelines.cli import main
from pipelines.commands import COMMANDS
from pipelines.stages.registry import STAGES

TINY = ["task=dubins", "size=tiny"]


def test_help_lists_every_command_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pipelines.cli", "--help"], capture_output=True, text=True
    )
    assert all(name in result.stdout for name in COMMANDS)
    assert {stage.command for stage in STAGES} <= set(COMMANDS)
    assert not re.search(r"torch|numpy|hydra", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluat"], "did you mean evaluate?"),
        (["run", "evaluate.epsiodes=3"], "did you mean evaluate.episodes?"),
        (["run", "task=cart"], ".yaml file or one of [bag, clutter, dubins, heat, own, topple], got 'cart'"),
        (["run", "dubins"], "key=value"),
        (["run", "seed=x"], "seed must be a valid integer"),
        (["run", "evaluate.episodes=0"], "evaluate.episodes must be greater than 0, got 0"),
        (["run", "critic.reachability.next_action=me"], "'actor' or 'policy'"),
        (["run", "evaluate.driver=no.such.driver"], "cannot import no.such.driver"),
        (["train-margin"], "run `latentcbf train-world-model` first"),
    ],
)
def test_invalid_input_gives_a_one_line_error(arguments, message, tmp_path, capsys):
    assert main([*arguments, f"run_dir={tmp_path}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_an_unwritable_directory_is_named(run_cli, tmp_path, monkeypatch):
    def raise_read_only(path, *_, **__):  # file permissions do not apply to the superuser
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "mkdir", raise_read_only)
    message = run_cli("run", *TINY, f"run_dir={tmp_path / 'mön run'}", fails=True)
    assert "Read-only" in message and "mön run" in message and "give a writable run_dir" in message


@pytest.mark.parametrize(
    ("override", "message"), [("parallel=ray", 'pip install ".[ray]"'), ("trainer.num_nodes=2", "requires SLURM")]
)
def test_a_missing_requirement_is_named(run_cli, tmp_path, monkeypatch, override, message):
    monkeypatch.setattr("pipelines.errors.find_spec", lambda module: None)
    assert message in run_cli("run", *TINY, override, f"run_dir={tmp_path}", fails=True)
