"""Open a rosbag2 directory, a ROS 1 bag or a bare MCAP file, and deserialize its messages. ROS is not required."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

Decoder = Callable[[bytes], Any]  # returns a dict, or an object with the message's fields as attributes
IDL_SEPARATOR = "=" * 80 + "\nIDL: "


@dataclass(frozen=True)
class Channel:
    """How the messages of one topic are serialized. `definition` is empty if the recording does not have it."""

    type_name: str
    encoding: str
    definition: bytes
    is_idl: bool = False


@dataclass(frozen=True)
class Bag:
    """An open recording. `read_messages(topics)` yields each topic, receive time in nanoseconds and content."""

    channels: dict[str, Channel]
    read_messages: Callable[[Collection[str]], Iterator[tuple[str, int, bytes]]]


@contextmanager
def open_bag(path: Path) -> Iterator[Bag]:
    """Open the recording at `path` read-only."""
    with (_open_mcap if path.suffix == ".mcap" and path.is_file() else _open_rosbag)(path) as bag:
        yield bag


@cache
def create_decoder(channel: Channel) -> Decoder | None:
    """Return the function that deserializes the messages of `channel`, or None if their type is undefined."""
    if channel.encoding == "json":
        return json.loads
    if channel.encoding == "protobuf":
        from mcap.records import Schema
        from mcap_protobuf.decoder import DecoderFactory

        schema = Schema(id=1, name=channel.type_name, encoding="protobuf", data=channel.definition)
        return DecoderFactory().decoder_for("protobuf", schema)
    if channel.encoding not in ("cdr", "ros1"):
        return None
    from rosbags.typesys import Stores, TypesysError, get_types_from_idl, get_types_from_msg, get_typestore

    type_name, text = channel.type_name.replace("::", "/"), channel.definition.decode()
    type_name = type_name if "/msg/" in type_name else type_name.replace("/", "/msg/", 1)
    # Before ROS 2 Iron, SQLite bags have no definitions, so only the standard types can be read.
    store = get_typestore(Stores.EMPTY) if text else _load_standard_types()
    try:
        if text and channel.is_idl:
            sections = [section.partition("\n")[2] for section in text.split(IDL_SEPARATOR)[1:]] or [text]
            store.register({name: x for section in sections for name, x in get_types_from_idl(section).items()})
        elif text:
            store.register(get_types_from_msg(text, type_name))
        store.get_msgdef(type_name)
    except (TypesysError, KeyError):
        return None
    return partial(store.deserialize_cdr if channel.encoding == "cdr" else store.deserialize_ros1, typename=type_name)


@cache
def _load_standard_types() -> Any:
    from rosbags.typesys import Stores, get_typestore

    return get_typestore(Stores.ROS2_HUMBLE)


@contextmanager
def _open_rosbag(path: Path) -> Iterator[Bag]:
    from rosbags import rosbag1, rosbag2

    is_ros1 = path.suffix == ".bag" and path.is_file()
    reader: Any = (rosbag1.Reader if is_ros1 else rosbag2.Reader)(path)

    def read_messages(topics: Collection[str]) -> Iterator[tuple[str, int, bytes]]:
        if connections := [connection for connection in reader.connections if connection.topic in topics]:
            yield from ((connection.topic, time, content) for connection, time, content in reader.messages(connections))

    with reader:
        encoding = "ros1" if is_ros1 else "cdr"
        channels = {
            x.topic: Channel(x.msgtype, encoding, x.msgdef.data.encode(), x.msgdef.format.name == "IDL")
            for x in reader.connections
        }
        yield Bag(channels, read_messages)


@contextmanager
def _open_mcap(path: Path) -> Iterator[Bag]:
    from mcap.reader import make_reader

    def read_records(topics: Collection[str] | None) -> Iterator[tuple[Any, Any, Any]]:
        with path.open("rb") as file:
            yield from make_reader(file, validate_crcs=True).iter_messages(topics)

    with path.open("rb") as file:
        summary = make_reader(file).get_summary()
    if summary and summary.channels:
        records = [(summary.schemas.get(channel.schema_id), channel) for channel in summary.channels.values()]
    else:  # the summary section is optional
        records = [*{channel.id: (schema, channel) for schema, channel, _ in read_records(None)}.values()]
    channels = {
        channel.topic: Channel(schema.name, channel.message_encoding, schema.data, schema.encoding.endswith("idl"))
        if schema
        else Channel("", channel.message_encoding, b"")
        for schema, channel in records
    }
    yield Bag(
        channels, lambda topics: ((x.topic, message.log_time, message.data) for _, x, message in read_records(topics))
    )
