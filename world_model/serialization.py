"""Save and load networks. Each is a directory with `weights.safetensors` and `config.json`; loading runs no code."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, get_args, get_type_hints

from safetensors.torch import load, save
from torch import Tensor, nn

from world_model.errors import ArtifactError, check_format, wrap_artifact_errors
from world_model.schema import deserialize_config, serialize_config

FORMAT = 4
STORED_ARGUMENT_KEYS = {  # constructor parameter → key in `config.json`
    "spec": "spaces",
    "feature_size": "features",
    "proprio_size": "proprio",
    "action_size": "actions",
    "input_size": "latent",
    "member_count": "members",
    "prior_scale": "roughness",
}


def serialize_argument(argument: Any) -> Any:
    """Return a JSON value for a dataclass, a plain value, or a `SerializableModule`'s constructor arguments."""
    if isinstance(argument, SerializableModule):
        return {STORED_ARGUMENT_KEYS.get(name, name): serialize_argument(x) for name, x in argument.arguments.items()}
    return serialize_config(argument) if is_dataclass(argument) else argument


def build_module(module_type: type[nn.Module], stored_arguments: dict[str, Any]) -> Any:
    """Invert `serialize_argument`. The type annotations select nested classes; the file never does."""
    annotations, arguments = get_type_hints(module_type.__init__), {}
    names = {STORED_ARGUMENT_KEYS.get(name, name): name for name in annotations}
    for key, value in stored_arguments.items():
        arguments[name := names[key]] = value
        for argument_type in (annotations[name], *get_args(annotations[name])) if value is not None else ():
            if isinstance(argument_type, type) and issubclass(argument_type, SerializableModule):
                arguments[name] = build_module(argument_type, value)
            elif isinstance(argument_type, type) and is_dataclass(argument_type):
                arguments[name] = deserialize_config(argument_type, value)
    return module_type(**arguments)


def write_header(directory: Path, kind: str, **content: Any) -> None:
    """Write `config.json` to `directory`, with `kind`, the format number and the serialised `content`."""
    header = {"kind": kind, "format": FORMAT} | {key: serialize_argument(value) for key, value in content.items()}
    (directory / "config.json").write_text(json.dumps(header, indent=2) + "\n", "utf-8")


def read_kind(directory: Path) -> str | None:
    """Return the `kind` in the header of `directory`, or None if it has no header."""
    path = directory / "config.json"
    with wrap_artifact_errors(path):
        return json.loads(path.read_text("utf-8")).get("kind") if path.is_file() else None


@contextmanager
def open_header(directory: Path, kind: str) -> Iterator[dict[str, Any]]:
    """Yield the validated `config.json` of `directory`. A parsing error in the block names that file."""
    path = directory / "config.json"
    if not path.is_file():
        raise ArtifactError(f"{directory} must contain a {kind}, but has no {path.name}")
    with wrap_artifact_errors(path):
        header = json.loads(path.read_text("utf-8"))
        if header.get("kind") != kind:
            raise ArtifactError(f"{directory} must contain a {kind}, got {header.get('kind', 'an unknown model')}")
        check_format(directory, header["format"], FORMAT)
        yield header


def check_inputs(directory: Path, header: dict[str, Any], inputs: Iterable["SerializableModule"]) -> None:
    """Raise `ArtifactError` unless `header` records the fingerprint of each network in `inputs`."""
    for network in inputs:
        if (expected := header["inputs"].get(network.kind)) != network.fingerprint:
            raise ArtifactError(
                f"Input fingerprint mismatch in {directory / 'config.json'}: expected {network.kind} "
                f"{str(expected)[:8]}, got {network.fingerprint[:8]}. Load all networks from one run."
            )


def get_fingerprints(networks: Iterable["SerializableModule"]) -> dict[str, str]:
    """Return the fingerprint of each of `networks`, by its kind."""
    return {network.kind: network.fingerprint for network in networks}


def rename_tensors(tensors: dict[str, Tensor], new_names: dict[str, str]) -> dict[str, Tensor]:
    """Replace the first component of each key of `tensors` by its entry in `new_names`, if it has one."""
    split_keys = (key.partition(".") for key in tensors)
    return {new_names.get(first, first) + dot + tail: tensors[first + dot + tail] for first, dot, tail in split_keys}


class SerializableModule(nn.Module):
    """A network that is stored with its constructor arguments and the fingerprints of its input networks."""

    kind: ClassVar[str]  # the name in stored files; it must not change when the class is renamed
    stored_tensor_names: ClassVar[dict[str, str]] = {}  # attribute → its name in `weights.safetensors`
    fingerprint: str  # SHA-256 of the weights, set by `save` and `load`

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.arguments = arguments

    def save(self, directory: Path, *inputs: "SerializableModule") -> None:
        """Write the network to `directory`, with the fingerprints of the `inputs` that it was trained on."""
        tensors = rename_tensors(self.state_dict(), self.stored_tensor_names)
        weights = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        self.fingerprint = hashlib.sha256(weights).hexdigest()
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "weights.safetensors").write_bytes(weights)
        write_header(
            directory, self.kind, fingerprint=self.fingerprint, inputs=get_fingerprints(inputs), arguments=self
        )

    @classmethod
    def load(cls, directory: Path, *inputs: "SerializableModule") -> Self:
        """Load the network, frozen. Raises `ArtifactError` unless it was trained on exactly these `inputs`."""
        with open_header(directory, cls.kind) as header:
            check_inputs(directory, header, inputs)
            path = directory / "weights.safetensors"
            weights = path.read_bytes() if path.exists() else b""
            if hashlib.sha256(weights).hexdigest() != header["fingerprint"]:
                raise ArtifactError(f"{path} is missing, damaged, or from another run")
            arguments, tensors = cls.migrate_checkpoint(header["arguments"], load(weights))
            network = build_module(cls, arguments)
            attribute_names = {stored_name: name for name, stored_name in cls.stored_tensor_names.items()}
            network.load_state_dict(rename_tensors(tensors, attribute_names))
        network.fingerprint = header["fingerprint"]
        return network.eval().requires_grad_(False)

    @staticmethod
    def migrate_checkpoint(arguments: dict[str, Any], weights: dict[str, Tensor]) -> tuple[dict, dict]:
        """Convert the stored arguments and tensors of an earlier format to those of the current one."""
        return arguments, weights
