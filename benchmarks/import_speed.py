"""Compare `latentcbf import` with decoding the same videos to RGB arrays, as the number of episodes grows.

python benchmarks/import_speed.py [LEROBOT_V2_DIRECTORY] [--episodes 2 8]

The dataset's complete episodes are repeated to reach each count. The default is a synthetic H.264 dataset. Times are
CPU seconds, without the interpreter's start.
"""

import argparse
import json
import os
import sys
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import av
from av.video.reformatter import VideoReformatter
from logs import DatasetShape, write_lerobot

from latentcbf.data.readers.lerobot_files import LeRobotFiles
from pipelines.cli import main as run_command
from pipelines.commands import COMMANDS


def repeat_episodes(source, directory, episode_count):
    """Create a dataset of `episode_count` episodes in `directory`, whose files are links to those of `source`."""
    files = LeRobotFiles(source.resolve())
    cameras = [key for key, feature in files.features.items() if feature["dtype"] == "video"]
    episodes = [[x.data_path, *x.video_paths.values()] for x in files.list_episodes(cameras).values()]
    templates = {"data_path": "{episode_index}.parquet", "video_path": "{video_key}-{episode_index}.mp4"}
    (directory / "meta").mkdir(parents=True)
    (directory / "meta" / "info.json").write_text(json.dumps(files.info | templates))
    for index, paths in enumerate(islice(cycle([x for x in episodes if all(map(Path.exists, x))]), episode_count)):
        for name, path in zip([f"{index}.parquet", *(f"{key}-{index}.mp4" for key in cameras)], paths, strict=True):
            (directory / name).symlink_to(path)


def decode_videos(directory):
    """Decode every video in `directory` to RGB arrays."""
    for path in directory.glob("*.mp4"):
        with av.open(path) as container:
            reformatter = VideoReformatter()
            for frame in container.decode(video=0):
                reformatter.reformat(frame, format="rgb24").to_ndarray()


def measure_usage(function):
    """Call `function` in a child process, and return its CPU seconds and its peak memory in MB."""
    if (process_id := os.fork()) == 0:
        sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
        os._exit(function() or 0)
    _, status, usage = os.wait4(process_id, 0)
    assert status == 0, f"{function} failed"
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path)
    parser.add_argument("--episodes", nargs="+", type=int, default=[2, 8])
    arguments = parser.parse_args()
    COMMANDS["import"].load_handler()  # imports torch before the measurements
    with TemporaryDirectory() as temporary_name:
        source = arguments.source or Path(temporary_name, "synthetic")
        if arguments.source is None:
            write_lerobot(source, DatasetShape(1, 512, 7, 300, 1))
        print("episodes  decoding  import  relative speed  peak memory")
        for count in arguments.episodes:
            repeat_episodes(source, directory := Path(temporary_name, str(count)), count)
            decoding_seconds, _ = measure_usage(partial(decode_videos, directory))
            seconds, memory = measure_usage(
                partial(run_command, ["import", f"source={directory}", f"run_dir={directory}-run"])
            )
            speed = decoding_seconds / seconds
            print(f"{count:8}{decoding_seconds:8.1f} s{seconds:6.1f} s{speed:16.2f}{memory:10.0f} MB", flush=True)


if __name__ == "__main__":
    main()
