"""Render a self-contained HTML page."""

import base64
import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from latentcbf.data.files import write_json
from pipelines.evaluation.assessment import Assessment


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a WebP data URL."""
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=88, method=2)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()


def render_page(template: str, **content: Any) -> str:
    """Render the Jinja `template` in this directory, with the variables in `content`."""
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"encode_data_url": encode_data_url, "percent": "{:.1%}".format}
    return templates.get_template(template).render(**content)


def write_report(
    output_directory: Path, template: str, assessment: Assessment, metrics: dict[str, Any], **content: Any
) -> None:
    """Write `index.html` and `report.json`. Both start with the assessment."""
    page = render_page(template, assessment=assessment, metrics=metrics, **content)
    (output_directory / "index.html").write_text(page, "utf-8")
    write_json(output_directory / "report.json", {"assessment": asdict(assessment)} | metrics)
