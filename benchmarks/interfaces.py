"""Time each import format, each command, and each filter mode through each interface, on synthetic logs.

python benchmarks/interfaces.py usual|tenfold|wide

Each network trains for 20 updates, because the update count is independent of the data. benchmarks/stages.py times
the updates.

python benchmarks/interfaces.py compare CHECKOUT [load step replan batch parallel_batch wide_step]

This times the pretrained bag filter instead, in CPU time, alternating with the checkout of another version, such as
0.3.0. `wide_step` has three 640×480 cameras and 26 action dimensions, and is compared with this version's `step`.
The batches give the time for each of 256 robots. `parallel_batch` is wall-clock time, and needs two idle cores.
"""

import json
import os
import runpy
import subprocess
import sys
import time
from collections import defaultdict
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np
from logs import WRITERS, DatasetShape

from latentcbf import SafetyFilter, SafetyWrapper, VectorSafetyWrapper
from latentcbf.backends.onnx_export import export_onnx
from latentcbf.control.modes import MODES

SHAPES = {
    "usual": DatasetShape(2, 64, 7, 60, 100),
    "tenfold": DatasetShape(2, 64, 7, 60, 1000),
    "wide": DatasetShape(3, 224, 14, 2000, 6),
}
NETWORKS = ("vision", "world_model", "margin", "outcomes", "critic", "nominal_value", "progress", "competence")
OVERRIDES = [
    "calibrate.check=false",
    "calibrate.risk=0.5",
    "evaluate.filters=[none,clf_cbf]",  # trains the time-to-goal network
    *(f"{name}.fit.steps=20" for name in NETWORKS),
]
TRAINING_COMMANDS = ("train-world-model", "train-margin", "train-critic", "calibrate")
COMMANDS = (*TRAINING_COMMANDS, "evaluate", "report", "run", "audit", "export")
BATCH_SIZE, TIMED_CALL_COUNT = 16, 50
MEASUREMENTS = ("load", "step", "replan", "batch", "parallel_batch", "wide_step")
ROUND_COUNT, LOAD_ROUND_COUNT = 30, 3
OnnxFilter = runpy.run_path(Path(__file__).parents[1] / "examples" / "onnx_filter.py")["OnnxFilter"]


def time_command(title, *arguments):
    """Run `latentcbf <arguments>`, and print its duration and peak memory."""
    start_time = time.monotonic()
    process = subprocess.Popen(["latentcbf", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, title
    print(f"{title:<22}{time.monotonic() - start_time:6.1f} s{usage.ru_maxrss / 2**20:6.1f} GB", flush=True)


class ConstantEnv(gym.Env):
    """Returns the same `observation` at every step, so that only the filter is timed."""

    def __init__(self, observation, action_size):
        boxes = {key: gym.spaces.Box(0, 255, x.shape, x.dtype) for key, x in observation.items()}
        self.observation, self.observation_space = observation, gym.spaces.Dict(boxes)
        self.action_space = gym.spaces.Box(-1, 1, (action_size,))

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0, False, False, {}


def measure_milliseconds(function, *arguments):
    """Return the median duration of `function(*arguments)`."""
    times = [time.perf_counter()]
    for _ in range(TIMED_CALL_COUNT):
        function(*arguments)
        times.append(time.perf_counter())
    return 1e3 * np.median(np.diff(times))


def time_interfaces(run_directory, mode, observation, action):
    """Return the milliseconds of one filter step for one robot, by interface."""
    safety_filter, onnx_path = SafetyFilter.load(run_directory / "filter", mode=mode), run_directory / "step.onnx"
    onnx_path.write_bytes(export_onnx(safety_filter.step))
    env = SafetyWrapper(ConstantEnv(observation, len(action)), safety_filter)
    constructors = [lambda: ConstantEnv(observation, len(action))] * BATCH_SIZE
    vector_env = VectorSafetyWrapper(gym.vector.SyncVectorEnv(constructors), safety_filter)
    env.reset()
    vector_env.reset()
    return {
        "Python": measure_milliseconds(safety_filter, observation, action),
        "wrapper": measure_milliseconds(env.step, action),
        f"each of {BATCH_SIZE}": measure_milliseconds(vector_env.step, np.tile(action, (BATCH_SIZE, 1))) / BATCH_SIZE,
        "ONNX": measure_milliseconds(OnnxFilter(str(onnx_path)), observation, action),
    }


def main(shape, directory):
    """Print all timings for datasets of `shape`, which are written to `directory`."""
    for name, write_dataset in WRITERS.items():
        source, run_directory = directory / f"{name}.log", directory / name
        # A separate process keeps the writer's memory out of the peak that the commands inherit.
        writer = get_context("fork").Process(target=write_dataset, args=(source, shape))
        writer.start()
        writer.join()
        time_command(f"import {name}", "import", f"source={source}", "robot.absolute=false", f"run_dir={run_directory}")
    for name in COMMANDS:
        time_command(name, name, *OVERRIDES, f"run_dir={run_directory}")
    cameras, proprio, actions, _ = shape.generate_episode(0)
    observation = {key: rows[0] for key, rows in (cameras | {"proprio": proprio}).items()}
    for mode in MODES:
        timings = time_interfaces(run_directory, mode, observation, actions[0])
        print(f"{mode:<12}", *(f"{interface} {value:.2f} ms" for interface, value in timings.items()), sep="   ")


def start_worker(checkout):
    """Return a process of `timed_calls.py` that imports the packages in `checkout`."""
    command = [sys.executable, Path(__file__).resolve().with_name("timed_calls.py")]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)


def request_durations(worker, name, round_index):
    """Return the seconds of one round of the measurement `name` in `worker`."""
    print(name, round_index, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare_checkouts(other_checkout, names):
    """Print the milliseconds of the measurements `names` in `other_checkout` and in this one, and their ratios."""
    checkouts, durations = {"other": other_checkout, "this": Path(__file__).parents[1]}, defaultdict(list)
    for round_index in range(1 + LOAD_ROUND_COUNT if "load" in names else 0):
        for version, checkout in checkouts.items():
            with start_worker(checkout) as worker:
                seconds = request_durations(worker, "load", 0)
            durations["load", version] += seconds if round_index else []  # the first round fills the graph cache
    with start_worker(checkouts["other"]) as other_worker, start_worker(checkouts["this"]) as this_worker:
        for round_index in range(ROUND_COUNT):
            for name in (name for name in MEASUREMENTS[1:] if name in names):
                reference = (this_worker, "step") if name == "wide_step" else (other_worker, name)
                durations[name, "other"] += request_durations(*reference, round_index)
                durations[name, "this"] += request_durations(this_worker, name, round_index)
    print(f"{'p50 / p99 ms':<16}{'reference':>20}{'this checkout':>20}{'speed-up':>16}")
    for name in names:
        reference, actual = (1e3 * np.percentile(durations[name, version], [50, 99]) for version in checkouts)
        cells = (f"{p50:.2f} / {p99:.2f}" for p50, p99 in (reference, actual, reference / actual))
        print("{:<16}{:>20}{:>20}{:>16}".format(name, *cells))


if __name__ == "__main__":
    if sys.argv[1] == "compare":
        compare_checkouts(Path(sys.argv[2]), sys.argv[3:] or MEASUREMENTS)
    else:
        with TemporaryDirectory() as temporary_directory:
            main(SHAPES[sys.argv[1]], Path(temporary_directory))
