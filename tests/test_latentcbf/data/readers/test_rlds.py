"""RLDS shards, written as TFDS writes them."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

from latentcbf.data.readers.tfrecord import compute_checksum, create_example_class
from latentcbf.errors import DataError

BRIDGE = Path(__file__).parents[5] / "shared" / "data" / "bridge_dataset"
STEPS = np.arange(8, dtype=np.float32)


def describe(kind, shape, dtype, **fields):
    return {kind: {"shape": {"dimensions": [*map(str, shape)]}, "dtype": dtype, **fields}}


def describe_group(**features):
    return {"featuresDict": {"features": features}}


def serialize_record(features):
    example = create_example_class()()
    for key, values in features.items():
        kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0])]
        getattr(example.features.feature.add(key=key).value, kind).value.extend(values)
    content = example.SerializeToString()
    length = struct.pack("<Q", len(content))
    return b"".join(part + struct.pack("<I", compute_checksum(part)) for part in (length, content))


@pytest.fixture
def shard_path(tmp_path, frames, encode_image):
    """The first of two shards, which has two episodes. The second shard is absent."""
    observation = describe_group(
        image=describe("image", [-1, -1, 3], "uint8"),
        wrist=describe("image", [16, 32, 3], "uint8"),
        depth=describe("image", [16, 32, 1], "float32"),
        state=describe("tensor", [2], "float64", encoding="zlib"),
        points=describe("tensor", [-1, 3], "float32"),
    )
    action = describe_group(
        open_gripper=describe("tensor", [], "bool"),
        terminate_episode=describe("tensor", [], "float32"),
        world_vector=describe("tensor", [2], "float32"),
    )
    steps = describe_group(observation=observation, action=action, instruction={"text": {}})
    features = describe_group(
        steps={"sequence": {"feature": steps}}, episode_metadata=describe_group(file_path={"text": {}})
    )
    (directory := tmp_path / "arm" / "1.0.0").mkdir(parents=True)
    (directory / "features.json").write_text(json.dumps(features))
    record = {
        "steps/observation/image": [*map(encode_image, frames)],
        "steps/observation/wrist": [*map(encode_image, 0 * frames)],
        "steps/observation/depth": [
            encode_image(np.full((16, 32, 1), t + 0.25, "<f4").view("u1"), "PNG") for t in STEPS
        ],
        "steps/observation/state": [zlib.compress(np.float64([t, -t]).tobytes()) for t in STEPS],
        "steps/action/open_gripper": [1] * 8,
        "steps/action/terminate_episode": [0.0] * 8,
        "steps/action/world_vector": STEPS.repeat(2).tolist(),
        "steps/instruction": [b"lift"] * 8,
    }
    records = [record | {"episode_metadata/file_path": [b"/lab/%s/1.h5" % x]} for x in (b"success", b"failure")]
    (path := directory / "arm-train.tfrecord-00000-of-00002").write_bytes(b"".join(map(serialize_record, records)))
    return path


def test_checksum_is_the_masked_crc32c():
    assert compute_checksum(bytes(8)) == 0x07980329  # the header of an empty record


def test_steps_are_aligned_columns(shard_path, read_episodes, identify_frames):
    importer, episodes = read_episodes(shard_path.parents[1])
    assert [x.name for x in episodes] == ["train_00000_0", "train_00000_1"]
    assert [*importer.dataset.skipped] == ["shard train_00001"] and [*importer.spec.cameras] == ["image"]
    assert identify_frames(episodes[1].observations["image"]) == [*range(8)]
    assert episodes[1].observations["proprio"].tolist() == [[t, -t] for t in range(8)]
    assert episodes[1].actions.tolist() == [[t, t, 1] for t in range(7)]
    assert [importer.dataset.read_columns(index)["episode_metadata/success"][0] for index in (0, 1)] == [True, False]


def test_a_translation_with_a_large_mean_is_not_declared_a_velocity(shard_path, read_episodes):
    assert "action/world_vector" not in read_episodes(shard_path)[0].dataset.action_kinds


def test_float_images_keep_their_values(shard_path, read_episodes):
    _, episodes = read_episodes(shard_path, cameras="observation/depth")
    assert np.array_equal(episodes[0].observations["depth"][:, 3, 5, 0], STEPS + 0.25)


def test_a_truncated_shard_supplies_its_complete_episodes(shard_path, read_episodes):
    shard_path.write_bytes(shard_path.read_bytes()[:-100])
    importer, episodes = read_episodes(shard_path)
    assert len(episodes) == 1 and "truncated after 1" in importer.dataset.skipped["the end of shard train_00000"]


@pytest.mark.parametrize("offset", [0, 500])
def test_a_damaged_shard_is_named(shard_path, read_episodes, offset):
    content = bytearray(shard_path.read_bytes())
    content[offset] ^= 1
    shard_path.write_bytes(content)
    with pytest.raises(DataError, match="00000-of-00002 is damaged"):
        read_episodes(shard_path.parent)


@pytest.mark.skipif(not BRIDGE.exists(), reason="requires the external datasets")
def test_bridge_dataset(run_cli, tmp_path):
    output = run_cli("import", f"source={next(BRIDGE.rglob('*-val.*'))}", f"run_dir={tmp_path}")
    assert "Added 25 episodes" in output and "observation/image_3" in output.partition("not used")[2]
