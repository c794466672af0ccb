"""HTML generation from template strings, with automatic escaping."""

import base64
import html
import importlib.resources
import io
from collections.abc import Iterable
from string.templatelib import Interpolation, Template
from typing import Any

from PIL import Image


def render_html(value: object, format_spec: str = "") -> str:
    """Render a template string, in which only the literal parts are markup.

    Interpolated templates and iterables are rendered recursively, and other values are formatted
    and escaped. Attribute values must be quoted in the template.

    >>> items = [t"<li>{name}</li>" for name in ("a < b", "c")]
    >>> print(render_html(t'<ul title="{'"'}">{items}</ul>{0.5:.0%}'))
    <ul title="&quot;"><li>a &lt; b</li><li>c</li></ul>50%
    """
    if isinstance(value, Template):
        return "".join(
            render_html(part.value, part.format_spec) if isinstance(part, Interpolation) else part
            for part in value
        )
    if isinstance(value, Iterable) and not isinstance(value, str):
        return "".join(map(render_html, value))
    return html.escape(format(value, format_spec))


def encode_data_url(image: Image.Image, image_format: str, **save_options: Any) -> str:
    """Encode ``image`` as a base64 ``data:`` URL."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **save_options)
    return make_data_url(buffer.getvalue(), image_format)


def make_data_url(data: bytes, image_format: str = "jpeg") -> str:
    """Return a base64 ``data:`` URL for an encoded image."""
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def read_asset(relative_path: str) -> str:
    """Read a style sheet, script or HTML file of this package."""
    return importlib.resources.files("hexsym.display").joinpath(relative_path).read_text("utf-8")
