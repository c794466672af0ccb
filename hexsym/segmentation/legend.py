"""The pixel value and the colour of each class of a map."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor

from hexsym.images.palette import Colour, get_class_colour
from hexsym.images.writer import Layer
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.paths import FilePath

LEGEND_SECTION = "legend"
"""Key of the legend in ``Model.sections``. A model without one maps each class to its index."""

_CODE_PATTERN = re.compile(r"0|[1-9][0-9]{0,8}")
_COLOUR_PATTERN = re.compile(r"#[0-9a-f]{6}")
_DESCRIPTION_PATTERN = re.compile(rb'\{"format": "hexsym (?:labels|map)"[ -~]*\}')
_HEADER_BYTES = 1 << 18
_MAX_NAMED_VALUE = 65_535


@dataclass(frozen=True)
class Legend:
    """The name, the pixel value and the colour (``#rrggbb``) of each class, by class index."""

    labels: tuple[str, ...]
    values: tuple[int, ...]
    colours: tuple[str, ...]

    @classmethod
    def from_labels(cls, labels: Sequence[str]) -> Legend:
        """Return the legend whose values are the indices. A colour name is its class's colour.

        >>> Legend.from_labels(["#ff0000", "water"])
        Legend(labels=('#ff0000', 'water'), values=(0, 1), colours=('#ff0000', '#f08e20'))
        """
        colours = (
            label if _COLOUR_PATTERN.fullmatch(label) else format_colour(get_class_colour(index))
            for index, label in enumerate(labels)
        )
        return cls(tuple(labels), tuple(range(len(labels))), tuple(colours))

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Legend:
        """Return the legend that :meth:`to_dict` wrote."""
        return cls(tuple(record["classes"]), tuple(record["values"]), tuple(record["colours"]))

    def to_dict(self) -> dict[str, Any]:
        """Return the legend as a map's metadata."""
        return {"classes": [*self.labels], "values": [*self.values], "colours": [*self.colours]}

    def to_tree(self) -> dict[str, Any]:
        """Return the legend as a section of a model."""
        return {"summary": self.to_dict()}

    @property
    def names(self) -> dict[int, str]:
        """The name of each class, by pixel value."""
        return dict(zip(self.values, self.labels, strict=True))

    @property
    def rgb(self) -> NDArray[np.uint8]:
        """The colours, shape (classes, 3)."""
        return np.array([*map(ImageColor.getrgb, self.colours)], np.uint8).reshape(-1, 3)

    def replace_colours(self, colours: Mapping[str, str]) -> Legend:
        """Return a copy with ``colours`` (CSS names or ``#rrggbb``) by class name."""
        if unknown_labels := sorted(colours.keys() - set(self.labels)):
            raise BadInputError(
                f"cannot colour {unknown_labels[0]!r}: the classes are {', '.join(self.labels)}"
            )
        merged = dict(zip(self.labels, self.colours, strict=True)) | dict(colours)
        return replace(self, colours=tuple(map(parse_colour, merged.values())))

    def make_layer(self, nodata: int | None = None) -> Layer:
        """Return the description of a raster band with these values, of the smallest type.

        By default ``nodata`` is the highest unused value of that type.
        """
        max_value = max(*self.values, len(self.values), 0)
        dtype = np.min_scalar_type(max_value)
        if nodata is None:
            nodata = next(n for n in range(np.iinfo(dtype).max, -1, -1) if n not in self.values)
        palette, names = None, self.names
        if dtype == np.uint8:
            palette = np.zeros((256, 3), np.uint8)
            palette[list(self.values)] = self.rgb
        category_count = max(self.values) + 1 if max_value <= _MAX_NAMED_VALUE else 0
        categories = [names.get(value, "") for value in range(category_count)]
        return Layer("labels", dtype, nodata, palette, categories)


def format_colour(colour: Colour) -> str:
    """Return an RGB colour as ``#rrggbb``."""
    return f"#{bytes(colour).hex()}"


def parse_colour(text: str) -> str:
    """Return a CSS colour as ``#rrggbb``.

    >>> parse_colour("navy")
    '#000080'
    """
    try:
        red, green, blue, *_ = ImageColor.getrgb(text)
        return format_colour((red, green, blue))
    except ValueError:
        raise BadInputError(f"expected a colour such as navy or #2670c8, got {text!r}") from None


def read_legend(path: FilePath) -> Legend | None:
    """Return the legend of a PNG or TIFF label raster or class map that hexsym wrote, or None."""
    try:
        with open(path, "rb") as file:
            match = _DESCRIPTION_PATTERN.search(file.read(_HEADER_BYTES))
        return match and Legend.from_dict(json.JSONDecoder().raw_decode(match[0].decode())[0])
    except OSError, ValueError, KeyError:
        return None


def make_legend(
    labels: Sequence[str],
    label_paths: Iterable[str],
    previous: Mapping[str, Any] | None = None,
) -> Legend:
    """Return the legend of a model that was trained on the label files ``label_paths``.

    A class keeps its value and colour from the ``previous`` legend section, or from a label raster
    with a legend. Otherwise a numeric name is the value. Any other class, or one whose value is
    taken, gets the lowest free value.

    >>> make_legend(["1", "10", "2"], []).values
    (1, 10, 2)
    """
    sources = [Legend.from_dict(previous["summary"])] if previous else []
    sources += filter(None, map(read_legend, label_paths))
    preferred = [pair for source in sources for pair in source.names.items()]
    preferred += [(int(label), label) for label in labels if _CODE_PATTERN.fullmatch(label)]
    values: dict[str, int] = {}
    for value, label in preferred:
        if label in labels and label not in values and value not in values.values():
            values[label] = value
    free_values = sorted(set(range(len(labels))) - set(values.values()))
    values.update(
        zip([label for label in labels if label not in values], free_values, strict=False)
    )
    colours = {
        label: colour
        for source in reversed(sources)
        for label, colour in zip(source.labels, source.colours, strict=True)
        if label in labels
    }
    legend = Legend.from_labels(labels).replace_colours(colours)
    return replace(legend, values=tuple(values[label] for label in labels))
