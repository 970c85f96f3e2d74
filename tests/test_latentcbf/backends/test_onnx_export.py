"""The exported graph, run by the example program."""

import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from policies import DiffusionPolicy

EXAMPLE = Path(__file__).parents[3] / "examples" / "onnx_filter.py"


@pytest.mark.parametrize(("task", "name", "shift"), [("dubins", "Dubins", {"speed": 1.25}), ("bag", "BagLift", {})])
def test_onnx_decides_as_python_does_over_whole_episodes(run_cli, load_pretrained, tmp_path, task, name, shift):
    run_cli("export", f"task={task}", f"run_dir={tmp_path}")
    exported, safety_filter = (
        runpy.run_path(EXAMPLE)["OnnxFilter"](str(tmp_path / "filter.onnx")),
        load_pretrained(task),
    )
    env, policy, statuses = gym.make(f"latentcbf/{name}-v0", **shift), DiffusionPolicy.load(f"pretrained:{task}"), set()
    for seed in range(4):
        (observation, _), done, t = env.reset(seed=seed), False, 0
        policy.reset(), safety_filter.reset(), exported.reset()
        while not done:
            nominal = policy.act(observation) * (np.nan if (t := t + 1) == 5 else 1)
            decision, (action, status) = safety_filter(observation, nominal), exported(observation, nominal)
            assert status == decision.status and np.allclose(action, decision.action, atol=1e-4)
            observation, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
            statuses.add(status)
    assert statuses >= {"nominal", "corrected", "fault"}


def test_the_example_needs_neither_torch_nor_latentcbf(run_cli, tmp_path):
    run_cli("export", "filter=pretrained:dubins", "filter=switch", f"export.path={tmp_path / 'a b.onnx'}")
    script = "import runpy, sys; sys.modules.update(torch=None, latentcbf=None)\n"
    script += "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    output = subprocess.check_output([sys.executable, "-c", script, EXAMPLE, tmp_path / "a b.onnx"], text=True)
    assert output.split()[-1] in ("nominal", "corrected", "fallback", "fault")
