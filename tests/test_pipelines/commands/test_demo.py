"""`latentcbf demo`."""

import json

from pipelines.cli import main


def test_demo_keeps_the_report_of_an_existing_run(run_directory):
    report = (run_directory / "report" / "report.json").read_text()
    settings = "report.videos=0", "evaluate.filters=[none,cbf]", "task.ground_truth=null"
    assert main(["demo", "task=dubins", "evaluate.episodes=3", *settings, f"run_dir={run_directory}"]) == 0
    assert (run_directory / "report" / "report.json").read_text() == report
    assert (
        json.loads((run_directory / "demo" / "report" / "report.json").read_text())["filters"]["cbf"]["success"] > 0.5
    )
