"""The benchmark tasks. To add one, add an entry to `TASKS`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from task_suite.references import (
    create_bag_reference,
    create_dubins_reference,
    create_pusht_reference,
    create_scripted_reference,
    load_reference,
)

REPOSITORY_DIRECTORY = Path(__file__).resolve().parents[2]
PUSHT_DIRECTORY = REPOSITORY_DIRECTORY / "examples" / "pusht"


@dataclass(frozen=True)
class Task:
    """A benchmark task: its environment, its nominal policy and its reference controller."""

    env_id: str
    policy: str | None  # None trains the task's own diffusion policy.
    create_reference: Callable
    task_config: str | None = None  # The value of `task=`. None passes `task.env=<env_id>`.
    is_external: bool = False
    recording_script: str | None = None  # In the external directory. If set, training uses no simulator.


def define_scripted_task(module, env_id, policy_name, reference_name, **fields):
    """Return a task whose environment, policy and reference controller are all defined in `module`."""
    create_reference = partial(load_reference, f"{module}:{reference_name}")
    return Task(f"{module}:{env_id}", f"{module}:{policy_name}", create_reference, **fields)


TASKS = {
    **{
        name: define_scripted_task(
            "classic_tasks", f"classic/{name}-v0", f"{name}_policy", f"{name}_reference", is_external=True
        )
        for name in ("cart_pole", "mountain_car")
    },
    "bottle": define_scripted_task(
        "topple_task",
        "Topple-v0",
        "topple_policy",
        "topple_reference",
        is_external=True,
        recording_script="record_topple.py",
    ),
    "pusht": Task(
        "keep_out:KeepOut-v0",
        str(PUSHT_DIRECTORY / "policy.py"),
        create_pusht_reference,
        str(PUSHT_DIRECTORY / "task.yaml"),
    ),
    "bag": Task("latentcbf.envs:latentcbf/BagLift-v0", "pretrained:bag", create_bag_reference, "bag"),
    "clutter": Task("latentcbf.envs:latentcbf/ClutteredBagLift-v0", None, create_bag_reference, "clutter"),
    **{
        name: Task(
            f"latentcbf.envs:latentcbf/{name.title()}-v0",
            f"pretrained:{name}",
            partial(create_scripted_reference, f"latentcbf.envs.{name}_drivers:{script_name}"),
            name,
        )
        for name, script_name in (("topple", "slide_carefully"), ("heat", "heat_carefully"))
    },
    "dubins": Task("latentcbf.envs:latentcbf/Dubins-v0", "pretrained:dubins", create_dubins_reference, "dubins"),
    **{
        name: define_scripted_task(
            f"benchmarks.simulators.{name}", f"benchmark/{name}-v0", "careless_policy", "reference_policy"
        )
        for name in ("lunar_lander", "car_racing", "highway")
    },
}
