"""Measure the outcomes after a distribution shift, the time until the filter adjusts, and the effect of `adapt`.

python benchmarks/drift.py dubins speed 1.25 --seeds 0 1 2 --adapt
"""

import argparse

import gymnasium as gym
import numpy as np

from latentcbf import FilteredPolicy, SafetyFilter
from pipelines.cli import main as run_cli
from pipelines.simulation.rollout import derive_episode_seed, run_episode
from policies import load_policy

ENV_IDS = {"dubins": "latentcbf/Dubins-v0", "bag": "latentcbf/BagLift-v0"}
DEFAULT_VALUES = {"speed": 1, "steering": 1, "friction": 0.8, "camera_shift": 0}
WARM_UP_EPISODE_COUNT = 5  # before the shift, so that the filter has evidence of the unchanged dynamics


class ResponseRecorder(FilteredPolicy):
    """Records in `responses` whether the gains or the drift monitor were active at each step of the episode."""

    def reset(self):
        super().reset()
        self.responses = []

    def act(self, observation):
        action = super().act(observation)
        self.responses.append(self.decision.drift > 0 or self.safety_filter.dynamics_gains != (1, 1))
        return action


def run_episodes(safety_filter, values, seed, arguments):
    """Run one episode for each of the `values` of the shifted setting. Return their outcomes and responses."""
    policy = ResponseRecorder(load_policy(f"pretrained:{arguments.task}"), safety_filter, lookahead=False)
    outcomes, responses = [], []
    for index, value in enumerate(values):
        env = gym.make(ENV_IDS[arguments.task], **{arguments.setting: value})
        outcomes.append(
            run_episode(env, safety_filter.spec, policy, derive_episode_seed("evaluate", seed, index)).outcome
        )
        responses.append(policy.responses)
    return outcomes, responses


def print_phase(title, outcomes, responses):
    """Print the outcome rates, the steps until the first response, and the failures up to the end of its episode."""
    fields = [f"{outcome} {outcomes.count(outcome) / len(outcomes):.1%}" for outcome in ("fail", "success")]
    if indices := [index for index, response in enumerate(responses) if any(response)]:
        fields.append(f"responds after {np.concatenate(responses).argmax()} steps, in episode {indices[0]}")
        fields.append(f"{outcomes[: indices[0] + 1].count('fail')} failures until then")
    print(title, *fields, sep="; ", flush=True)


def main():
    """Measure each `drift` setting, and then the adapted filter with the new and the original dynamics."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=ENV_IDS)
    parser.add_argument("setting", choices=DEFAULT_VALUES)
    parser.add_argument("value", type=float)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="of the episodes, and of adapt")
    parser.add_argument("--drift", nargs="*", default=["none", "episode", "lasting"])
    parser.add_argument("--gradual", action="store_true", help="shift linearly over the episodes")
    parser.add_argument("--adapt", action="store_true")
    arguments = parser.parse_args()

    default_value, count = DEFAULT_VALUES[arguments.setting], arguments.episodes
    values = np.linspace(default_value if arguments.gradual else arguments.value, arguments.value, count)
    for seed in arguments.seeds:
        for drift in arguments.drift:
            safety_filter = SafetyFilter.load(f"pretrained:{arguments.task}", drift=drift)
            run_episodes(safety_filter, [default_value] * WARM_UP_EPISODE_COUNT, seed, arguments)
            print_phase(f"seed {seed}, drift={drift}", *run_episodes(safety_filter, values, seed, arguments))
        if arguments.adapt:
            run_directory = f"runs/drift/{arguments.setting}-{seed}"
            overrides = [f"task={arguments.task}", f"task.arguments.{arguments.setting}={arguments.value}"]
            overrides += ["evaluate.episodes=1", "evaluate.filters=[none]", "report.videos=0", "calibrate.check=false"]
            assert run_cli(["adapt", *overrides, f"seed={seed}", f"run_dir={run_directory}"]) == 0
            for title, value in (("new", arguments.value), ("original", default_value)):
                safety_filter = SafetyFilter.load(f"{run_directory}/adapted/filter")
                results = run_episodes(safety_filter, [value] * count, seed, arguments)
                print_phase(f"seed {seed}, adapted, {title} dynamics", *results)


if __name__ == "__main__":
    main()
