"""Measure the time and peak memory of importing and training on a log that is repeated a given number of times.

python benchmarks/many_frames.py arm.hdf5 25
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py

STAGES = ("vision", "world_model", "margin", "outcomes", "critic", "nominal_value", "competence")
source, repeat_count = Path(sys.argv[1]).resolve(), int(sys.argv[2])
failure_steps = [
    line.partition(",")[2] for line in source.with_suffix(".csv").read_text().splitlines()[1:]
] * repeat_count

with TemporaryDirectory() as directory:
    with h5py.File(f"{directory}/log.hdf5", "w") as file:
        for index in range(len(failure_steps)):
            file[f"data/demo_{index}"] = h5py.ExternalLink(
                source, f"data/demo_{index % (len(failure_steps) // repeat_count)}"
            )
    Path(directory, "labels.csv").write_text(
        "episode,failure_step\n" + "".join(map("{},{}\n".format, range(len(failure_steps)), failure_steps))
    )
    step_overrides = [f"{stage}.fit.steps=100" for stage in STAGES]  # the update count is independent of the data
    for command in (
        ["import", "source=log.hdf5", "labels=labels.csv", "robot.cameras=[obs/scene]"],
        ["run", "calibrate.check=false", *step_overrides],
    ):
        start_time, process = time.monotonic(), subprocess.Popen(["latentcbf", *command, "run_dir=run"], cwd=directory)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - start_time
        print(f"== {command[0]}: exit {status}, {seconds:.0f} s, {usage.ru_maxrss / 2**20:.2f} GB")
