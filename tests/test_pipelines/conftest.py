"""Fixtures for the tests of the commands and the stages."""

import json
import re

import pytest

from pipelines.cli import main


@pytest.fixture
def run_stages(run_directory, capsys):
    """Return a function that runs a command on a copy of the tiny run. It returns the stages that ran, or the error."""

    def run_command(command, *overrides):
        exit_status = main([command, "task=dubins", "size=tiny", f"run_dir={run_directory}", *overrides])
        output, error = capsys.readouterr()
        return error.splitlines()[-1] if exit_status else re.findall(r"^(\w+): done", output, re.MULTILINE)

    return run_command


@pytest.fixture
def read_explorer():
    """Return a function that gives the timelines of each episode in the page at a path, by the filter's name."""

    def read_episodes(path):
        page = path.read_text("utf-8")
        summaries = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])["episodes"]
        pairs = zip(summaries, map(json.loads, re.findall("<!--(.*?)-->", page)), strict=True)
        return [{name: summary[name] | details[name] for name in summary} for summary, details in pairs]

    return read_episodes
