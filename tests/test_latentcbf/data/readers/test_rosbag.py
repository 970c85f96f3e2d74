"""rosbag2, ROS 1 bags and bare MCAP files, resampled to the control rate."""

import base64
import json
import sqlite3
from fractions import Fraction
from functools import cache

import av
import numpy as np
import pytest
from google.protobuf.wrappers_pb2 import DoubleValue

from latentcbf.data.readers.bag_messages import FrameDecoder, extract_vectors
from latentcbf.errors import DataError

pytest.importorskip("rosbags")
from mcap.writer import Writer as McapWriter
from mcap_protobuf.schema import register_schema
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

load_types = cache(get_typestore)
START = 1_700_000_000 * 10**9


def list_messages(store, frames, encode_image, is_reversed=False):
    """Return (milliseconds, topic, message): cameras at 10 Hz, commands at 20 Hz and two joints at 50 Hz."""

    def create(type_name, *fields):
        return store.types[type_name.replace("/", "/msg/")](*fields)

    stamp = create("builtin_interfaces/Time", 0, 0)
    has_sequence_number = len(store.fielddefs["std_msgs/msg/Header"][1]) == 3
    header, empty = create("std_msgs/Header", *[0] * has_sequence_number, stamp, ""), np.zeros(0)
    messages = [(430, "/failure", create("std_msgs/Bool", True)), (440, "/failure", create("std_msgs/Bool", False))]
    for step, frame in enumerate(frames):
        raw = create("sensor_msgs/Image", header, 16, 32, "bgr8", 0, 96, frame[..., ::-1].ravel())
        jpeg = create("sensor_msgs/CompressedImage", header, "jpeg", np.frombuffer(encode_image(frame), np.uint8))
        messages += [(100 * step, "/front/image", raw), (100 * step, "/front/image/compressed", jpeg)]
    for time in range(0, 800, 20):
        names, positions = (["lift", "pan"], [-time, time]) if is_reversed else (["pan", "lift"], [time, -time])
        joints = create("sensor_msgs/JointState", header, names, np.float64(positions), empty, empty)
        messages.append((time, "/joint_states", joints))
    for time in range(30, 800, 50):
        vectors = create("geometry_msgs/Vector3", time, 0, 0), create("geometry_msgs/Vector3", 0, 0, 1)
        messages.append((time, "/cmd_vel", create("geometry_msgs/Twist", *vectors)))
    return sorted(messages, key=lambda message: message[0])


@pytest.fixture
def write_bag(frames, encode_image):
    def write_messages(path, storage, is_reversed=False, omitted_topic=None):
        store, connections = load_types(Stores.ROS1_NOETIC if storage == "ros1" else Stores.ROS2_HUMBLE), {}
        if storage == "ros1":
            writer, serialize = rosbag1.Writer(path := path.with_suffix(".bag")), store.serialize_ros1
        else:
            writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage.upper()])
            serialize = store.serialize_cdr
        with writer:
            for time, topic, message in list_messages(store, frames, encode_image, is_reversed):
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=store)
                if topic != omitted_topic:
                    writer.write(connections[topic], START + time * 10**6, serialize(message, message.__msgtype__))
        return path

    return write_messages


@pytest.mark.parametrize("storage", ["sqlite3", "mcap", "ros1", "bare mcap", "no definitions"])
def test_each_tick_takes_the_last_message(tmp_path, write_bag, read_episodes, identify_frames, storage):
    plugin = {"bare mcap": "mcap", "no definitions": "sqlite3"}.get(storage, storage)
    for index in (0, 1):
        path = write_bag(tmp_path / f"take_{index}", plugin, is_reversed=index == 1)
        if storage == "bare mcap":
            (path / "metadata.yaml").unlink()
        elif storage == "no definitions":  # as ROS 2 Humble records
            with sqlite3.connect(next(path.glob("*.db3"))) as database:
                database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version = 3")
    importer, episodes = read_episodes(tmp_path)
    ticks = range(30, 700, 100)
    assert (importer.spec.control_rate, importer.spec.proprio_names, len(episodes)) == (10, ["pan", "lift"], 2)
    assert [*importer.spec.cameras] == ["front_image"] and importer.spec.action_names[5] == "angular.z"
    for episode in episodes:
        assert identify_frames(episode.observations["front_image"]) == [*range(7)]
        assert episode.observations["proprio"].tolist() == [[tick - 10, 10 - tick] for tick in ticks]
        assert episode.actions[:, 0].tolist() == [*ticks][:-1] and episode.first_failure == 4


def test_settings_select_the_rate_and_the_topics(tmp_path, write_bag, read_episodes, identify_frames):
    settings = {"rate": 5, "cameras": "/front/image/compressed", "action": ["/cmd_vel:0:1", "/cmd_vel/angular:2:3"]}
    _, (episode,) = read_episodes(write_bag(tmp_path / "take", "sqlite3"), **settings)
    assert identify_frames(episode.observations["front_image"]) == [0, 2, 4, 6]
    assert episode.actions.tolist() == [[30, 1], [230, 1], [430, 1]]


def test_errors_name_the_recording(tmp_path, write_bag, read_episodes, monkeypatch):
    write_bag(tmp_path / "take_0", "mcap")
    (path,) = write_bag(tmp_path / "take_1", "mcap", omitted_topic="/cmd_vel").glob("*.mcap")
    with pytest.raises(DataError, match="take_1 must have the topic /cmd_vel"):
        read_episodes(tmp_path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(DataError, match=r"cannot read .*take_1"):
        read_episodes(path)
    monkeypatch.setattr("latentcbf.data.readers.rosbag.find_spec", lambda name: None)
    with pytest.raises(DataError, match=r"\[ros\]"):
        read_episodes(tmp_path)


def test_mcap_with_json_protobuf_and_video(tmp_path, read_episodes, frames, identify_frames):
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 32, 16, "yuv420p", Fraction(1, 10)
    codec.options = {"tune": "zerolatency", "x264-params": "keyint=3:scenecut=0"}
    packets = [x for frame in frames for x in codec.encode(av.VideoFrame.from_ndarray(frame, format="rgb24"))]
    with (path := tmp_path / "take.mcap").open("wb") as file:
        (writer := McapWriter(file)).start()
        camera = writer.register_channel("camera", "json", 0)
        action = writer.register_channel("action", "protobuf", register_schema(writer, DoubleValue))
        for step in range(1, 8):  # the recording starts between two keyframes
            packet = {"format": "h264", "data": base64.b64encode(bytes(packets[step])).decode()}
            writer.add_message(camera, step * 10**8, json.dumps(packet).encode(), 0)
            writer.add_message(action, step * 10**8, DoubleValue(value=step).SerializeToString(), 0)
        writer.finish()
    _, (episode,) = read_episodes(path, rate=5)
    assert identify_frames(episode.observations["camera"]) == [3, 5, 7] and episode.actions.tolist() == [[3], [5]]


@pytest.mark.parametrize(
    ("encoding", "row", "expected"),
    [("16UC1", [1, 2, 0, 3, 9, 9], [[258], [3]]), ("bgra8", [1, 2, 3, 255, 4, 5, 6, 255, 9], [[3, 2, 1], [6, 5, 4]])],
)
def test_raw_images_may_be_padded_and_big_endian(encoding, row, expected):
    fields = {"encoding": encoding, "height": 2, "width": 2, "is_bigendian": 1, "data": bytes(row * 2)}
    assert FrameDecoder().decode_frame(fields).tolist() == [expected] * 2


def test_a_trajectory_gives_its_first_point_by_joint_name():
    points = [{"positions": [1, 2], "velocities": [], "time_from_start": {"sec": 1}}]
    assert extract_vectors({"joint_names": ["pan", "lift"], "points": points})[""] == {"pan": 1, "lift": 2}
