"""`latentcbf export`: write a filter as one ONNX file."""

from pathlib import Path

from latentcbf.backends.runtime_export import export_checkpoint
from latentcbf.data.files import atomic_write
from pipelines.commands.filter_source import load_checkpoint
from pipelines.commands.invocation import Invocation


def export_filter(invocation: Invocation) -> None:
    """Write the filter to `export.path`, or else to `filter.onnx` in the run directory."""
    config = invocation.config.export
    model = export_checkpoint(load_checkpoint(invocation), config.batch_size)
    path = Path(config.path).expanduser() if config.path else invocation.run_directory / "filter.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(model)
    print(f"Wrote {path} ({len(model) / 2**20:.1f} MB)")
