"""`train_filter`, and the notebook that demonstrates it."""

import io
import json
import re
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from latentcbf import SafetyFilter, train_filter
from latentcbf.training_api import format_overrides
from pipelines.config.loader import compose_config

NOTEBOOK_PATH = Path(__file__).parents[2] / "examples" / "train_filter.ipynb"


class InterruptingOutput(io.StringIO):
    """Simulates Ctrl-C when the first stage has finished."""

    def write(self, text):
        if "split: done" in text:
            raise KeyboardInterrupt
        return super().write(text)


def test_the_notebook_resumes_after_an_interrupt_in_a_repository_with_conflicting_packages(
    tmp_path, monkeypatch, capsys
):
    for name in ("policies", "pipelines", "conf"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise ImportError('user package')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    namespace = {}
    for cell in json.loads(NOTEBOOK_PATH.read_text("utf-8"))["cells"]:
        code = "".join(cell["source"]) if cell["cell_type"] == "code" else ""
        if "train_filter(" in code:
            with redirect_stdout(InterruptingOutput()), pytest.raises(KeyboardInterrupt):
                exec(code, namespace)
        exec(code, namespace)
    output = capsys.readouterr().out
    assert "split: up to date" in output and "critic: done" in output
    assert re.search(r"\r\w+: +\d+%\|", output)  # a progress bar
    assert isinstance(namespace["safety_filter"], SafetyFilter) and len(namespace["decisions"]) > 5
    assert Path("runs/notebook/report/index.html").exists()


def test_settings_reach_the_configuration():
    robot = {"absolute": np.arange(2), "names": ["x, y", "mön"], "rate": None}
    settings = {"labels": Path("my labels, (1).csv"), "robot": robot, "calibrate.risk": 1e-5, "size": "tiny"}
    config = compose_config([*format_overrides(settings | {"familiarity": {"enabled": True}})])
    assert (config.robot.absolute, config.robot.names, config.robot.rate) == ([0, 1], robot["names"], None)
    assert (config.labels, config.calibrate.risk, config.familiarity.enabled) == ("my labels, (1).csv", 1e-5, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"calibrate": {"rsk": 0.1}}, "^unknown key 'calibrate.rsk'; did you mean calibrate.risk"),
        ({"policy": print}, "policy must be a number, string, path"),
        ({"run_dir": "runs/other"}, "run_dir must be given as output_directory"),
    ],
)
def test_invalid_settings_raise_value_error(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        train_filter(None, tmp_path, **settings)
