"""Band names and radiometric scaling, as GDAL records them."""

import contextlib
from collections import defaultdict
from typing import Any, NamedTuple


class Band(NamedTuple):
    """A band's name, and the conversion ``stored * scale + offset`` to its physical unit."""

    name: str = ""
    scale: float = 1.0
    offset: float = 0.0


def parse_band_metadata(xml: str | bytes) -> dict[int, Band]:
    """Return the bands, by index, of a TIFF's GDAL_METADATA tag or of an ``.aux.xml`` file.

    >>> parse_band_metadata('<a><Item sample="2" role="scale">0.5</Item></a>')
    {2: Band(name='', scale=0.5, offset=0.0)}
    """
    from xml.etree import ElementTree

    fields = defaultdict[int, dict[str, Any]](dict)
    with contextlib.suppress(ElementTree.ParseError, ValueError):  # Pixels remain readable.
        root = ElementTree.fromstring(xml)
        items = [(int(item.get("sample", 0)), item.get("role"), item.text) for item in root]
        for band in root.iterfind("PAMRasterBand"):
            items += [(int(band.get("band", 1)) - 1, item.tag.lower(), item.text) for item in band]
        for index, role, text in items:
            if text and role == "description":
                fields[index]["name"] = text
            elif text and role in ("scale", "offset") and float(text):
                fields[index][role] = float(text)
    return {index: Band(**values) for index, values in fields.items()}
