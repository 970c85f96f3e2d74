"""A later import must match the stored episodes by names, order and rate."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from latentcbf.data.imported_store import ImportedEpisodeStore

FIXTURE = Path(__file__).parents[2] / "fixtures" / "lerobot-v2"


@pytest.fixture
def import_source(run_cli, tmp_path):
    arguments = f"run_dir={tmp_path / 'run'}", "robot.absolute=false"
    return lambda source, *overrides, **options: run_cli(
        "import", f"source={source}", *arguments, *overrides, **options
    )


def copy_lerobot(path, fps=30, state=("pan", "lift"), action=("a", "b")):
    info_path = shutil.copytree(FIXTURE, path) / "meta" / "info.json"
    info = json.loads(info_path.read_text()) | {"fps": fps}
    info["features"]["observation.state"]["names"], info["features"]["action"]["names"] = state, action
    info_path.write_text(json.dumps(info))
    return path


def write_robomimic(path, level):
    columns = {"obs/a": [1.0] * 4, "obs/b": [2.0] * 4, "actions": [level] * 4, "actions_abs": [9.0] * 4}
    columns |= {f"obs/{camera}": np.full((4, 16, 16, 3), level, np.uint8) for camera in ("left", "right")}
    with h5py.File(path, "w") as file:
        file.create_group("data/demo_0").update(columns)
    return path


def test_other_names_or_another_rate_are_refused(import_source, tmp_path):
    declarations = "robot.rate=15", "robot.names=[u,v]"  # a declaration must not hide a difference between datasets
    import_source(copy_lerobot(tmp_path / "first"), *declarations)
    for index, (changes, subject) in enumerate(
        [({"fps": 10}, "robot.rate=15"), ({"state": ["x", "y"]}, "proprio"), ({"action": ["c", "d"]}, "robot.names")]
    ):
        assert subject in import_source(copy_lerobot(tmp_path / str(index), **changes), *declarations, fails=True)
    assert "3 were already imported" in import_source(copy_lerobot(tmp_path / "same"), *declarations)


def test_named_dimensions_are_reordered(import_source, tmp_path):
    import_source(copy_lerobot(tmp_path / "first"))
    import_source(copy_lerobot(tmp_path / "second", state=["lift", "pan"], action=["b", "a"]))
    first, second = map(ImportedEpisodeStore.find_in(tmp_path / "run").load, (1, 4))
    assert np.array_equal(second.observations["proprio"], first.observations["proprio"][:, ::-1])
    assert np.array_equal(second.actions, first.actions[:, ::-1])


def test_keys_keep_the_stored_order_and_identity(import_source, tmp_path):
    import_source(write_robomimic(tmp_path / "first", 1), "robot.proprio=[obs/a,obs/b]")
    second = write_robomimic(tmp_path / "second", 2)
    assert "robot.action=['actions']" in import_source(second, "robot.action=actions_abs", fails=True)
    assert "robot.proprio=['a', 'b']" in import_source(second, "robot.proprio=[obs/a,actions_abs]", fails=True)
    import_source(second, "robot.proprio=[obs/b,obs/a]", "robot.cameras=[obs/right,obs/left]")
    store = ImportedEpisodeStore.find_in(tmp_path / "run")
    assert store.load(1).observations["proprio"][0].tolist() == [1, 2] and [*store.spec.cameras] == ["left", "right"]
