"""The assessment, the exit status and `calibrate.risk=`, through the command line."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from latentcbf.config import OperatingPoint
from latentcbf.errors import TrainingValidationError
from latentcbf.models.checkpoint import FilterCheckpoint
from pipelines.cli import main
from pipelines.engine.runner import run_stage_if_stale

CURVE = (OperatingPoint(-5.0, 50, 0.6, 0.4, 0.72), OperatingPoint(0.05, 300, 0.0, 0.9, 0.01))


def read_report(run_directory):
    return json.loads((run_directory / "report" / "report.json").read_text())


@pytest.fixture
def arguments(tmp_path):
    """Evaluate a pretrained filter with `CURVE` on 2 episodes, which is too few for it to be deployable."""
    checkpoint = FilterCheckpoint.load("pretrained:dubins")
    thresholds = replace(checkpoint.thresholds, curve=CURVE, curve_source="closed_loop")
    replace(checkpoint, thresholds=thresholds).save(tmp_path / "filter")
    sources = "task=dubins", "task.ground_truth=null", "policy=pretrained:dubins", f"filter={tmp_path / 'filter'}"
    return *sources, "evaluate.episodes=2", "evaluate.filters=[none,cbf]", "report.videos=0", f"run_dir={tmp_path}/run"


def test_only_run_fails_on_a_filter_that_is_not_deployable(run_cli, arguments, tmp_path):
    for _ in range(2):  # the second time, every stage is up to date
        assert "not deployable" in run_cli("run", *arguments, fails=True)
    assessment, page = read_report(tmp_path / "run")["assessment"], (tmp_path / "run/report/index.html").read_text()
    assert [*assessment] == ["deployable", "recommended_filter", "reasons", "next_steps"]
    assert assessment["deployable"] is False and "evaluate.episodes=29" in assessment["next_steps"][0]
    assert page.index("Not deployable") < page.index("<table") < page.index("Failures against success")
    for name, *overrides in (["run", "calibrate.check=false"], ["evaluate"], ["report"]):
        assert run_cli(name, *arguments, *overrides).endswith(assessment["next_steps"][-1] + "\n")


def test_a_risk_on_the_command_line_selects_the_threshold(run_cli, arguments, tmp_path):
    for risk, expected in ((0.02, 0.05), (0.8, -5.0)):
        run_cli("demo", *arguments, f"calibrate.risk={risk}")
        report = read_report(tmp_path / "run")
        assert (report["thresholds"]["avoid"], report["thresholds"]["risk"]) == (expected, risk)
        assert (report["filters"]["cbf"]["intervention_rate"] > 0) == (expected > 0)
    assert report["assessment"]["deployable"]
    run_cli("run", *arguments, "calibrate.risk=0.8")
    for name in ("evaluate", "demo", "export", "audit"):
        assert "risk must be at least 0.01," in run_cli(name, *arguments, "calibrate.risk=0.001", fails=True)
    run_cli("export", *arguments, "calibrate.risk=0.8")
    graph = onnx.load(tmp_path / "run" / "filter.onnx").graph
    constants = [*graph.initializer, *(a.t for node in graph.node for a in node.attribute if a.HasField("t"))]
    assert any(np.array_equal(onnx.numpy_helper.to_array(constant), -5.0) for constant in constants)


def test_lookahead_without_plan_reuses_the_cbf_episodes(run_cli, arguments, tmp_path):
    (tmp_path / "straight.py").write_text("def act(observation):\n    return [0.0]\n")
    run_cli(
        "run", *arguments, f"policy={tmp_path / 'straight.py'}", "evaluate.filters=[none,lookahead,cbf]", fails=True
    )
    filters = read_report(tmp_path / "run")["filters"]
    assert filters["lookahead"] == filters["cbf"]  # a second simulation would have other latencies


def test_an_early_stop_replaces_the_report_and_can_be_resumed(run_cli, arguments, tmp_path, monkeypatch):
    run_cli("run", *arguments, "calibrate.risk=0.8")
    assert read_report(tmp_path / "run")["assessment"]["deployable"]
    message = "the margin of <script> collapsed"

    def fail_check(run, stage):
        raise TrainingValidationError(message)

    with monkeypatch.context() as patch:
        patch.setattr("pipelines.engine.scheduler.run_stage_if_stale", fail_check)
        assert message in run_cli("run", *arguments, fails=True)
    assessment = read_report(tmp_path / "run")["assessment"]
    assert (assessment["deployable"], assessment["reasons"]) == (False, [message])
    assert "&lt;script&gt;" in (tmp_path / "run/report/index.html").read_text()
    assert "evaluation: up to date\nreport: done" in run_cli("run", *arguments, "calibrate.risk=0.8")
    assert read_report(tmp_path / "run")["assessment"]["deployable"]


def test_a_sweep_finishes_every_seed_and_then_fails(arguments, tmp_path, monkeypatch, capsys):
    def fail_first_seed(run, stage):
        if run.config.seed == 0:
            raise TrainingValidationError("the critic collapsed")
        run_stage_if_stale(run, stage)

    monkeypatch.setattr("pipelines.engine.scheduler.run_stage_if_stale", fail_first_seed)
    assert main(["sweep", *arguments, "evaluate.filters=[none]", "workers=1", "sweep.seeds=[0,1,2]"]) == 1
    output, error = capsys.readouterr()
    assert output.count("Not deployable") == 3 and "seeds [0, 1, 2]" in error
    assert "filters" in read_report(tmp_path / "run" / "seed-2")
