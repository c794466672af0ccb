"""Vector files as GeoJSON documents. Formats other than GeoJSON need the ``gis`` extra."""

import contextlib
import io
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from hexsym.images.files import get_extension
from hexsym.images.geo.gdal import import_gis_library
from hexsym.runtime.errors import BadFileError
from hexsym.runtime.memory import require_memory

GEOJSON_EXTENSIONS = (".geojson", ".json")
VECTOR_EXTENSIONS = (
    *GEOJSON_EXTENSIONS,
    *(".shp", ".zip", ".gpkg", ".fgb", ".gdb", ".kml", ".kmz", ".gml", ".tab", ".mif", ".geojsonl"),
)
_PARSED_SIZE_RATIO = 12
"""Bytes of memory per byte of a parsed file."""
_UNDEFINED_CRS = re.compile(r'LOCAL_CS|ENGCRS|\w+\["Undefined')
"""WKT that does not locate coordinates on the Earth."""
_MEMORY_ADVICE = "simplify the polygons"


def read_vector_file(path: str) -> Any:
    """Read a file with one of :data:`VECTOR_EXTENSIONS`, with any coordinate system in "crs"."""
    try:
        size = os.path.getsize(path)
        if get_extension(path) not in GEOJSON_EXTENSIONS:
            require_memory(size, path, _MEMORY_ADVICE)
            return _read_with_gdal(path)
        return _parse_geojson(path, size, Path(path))
    except OSError as error:
        raise BadFileError(path, f"cannot read the labels: {error.strerror}") from None


def _parse_geojson(path: str, size: int, source: Path | io.BytesIO) -> Any:
    require_memory(size * _PARSED_SIZE_RATIO, path, _MEMORY_ADVICE)
    try:
        return json.loads(source.read_bytes() if isinstance(source, Path) else source.getvalue())
    except UnicodeDecodeError:
        raise BadFileError(path, "not UTF-8 text, as GeoJSON must be") from None
    except (ValueError, RecursionError) as error:
        raise BadFileError(path, f"not valid JSON: {error}") from None


def _read_with_gdal(path: str) -> Any:
    """Convert the file's only layer of features. GDAL approximates curves by line segments."""
    pyogrio = import_gis_library("pyogrio", f"reading {os.path.basename(path)}")
    errors, buffer = pyogrio.errors, io.BytesIO()
    source = os.path.abspath(path)  # GDAL would treat some relative names as connection strings.
    try:
        with warnings.catch_warnings(action="ignore"):
            layers = [name for name, geometry_type in pyogrio.list_layers(source) if geometry_type]
            if len(layers) != 1:
                names = ", ".join(layers) or "none"
                raise BadFileError(path, f"expected one layer of features (found: {names})")
            metadata, _, geometries, columns = pyogrio.raw.read(
                source, layer=layers[0], force_2d=True, datetime_as_string=True
            )
            pyogrio.raw.write(buffer, geometries, [], [], driver="GeoJSON", geometry_type="Unknown")
    except (errors.DataSourceError, errors.DataLayerError, UnicodeDecodeError) as error:
        raise BadFileError(path, f"cannot read the labels ({error})") from None
    document = _parse_geojson(path, buffer.getbuffer().nbytes, buffer)
    encodings = ["utf-8"]
    if metadata["encoding"] != "UTF-8":  # GDAL found no encoding, or one like ArcGIS's "ANSI 1251".
        code_page = Path(path).with_suffix(".cpg")
        encodings += code_page.read_text("latin-1").split() if code_page.exists() else ["cp1252"]
    for field, column in zip(metadata["fields"], columns, strict=True):
        for feature, value in zip(document["features"], column.tolist(), strict=True):
            feature["properties"][_recode_text(field, encodings)] = _recode_text(value, encodings)
    crs = metadata["crs"] or ""
    return document | {"crs": {"properties": {"name": "" if _UNDEFINED_CRS.match(crs) else crs}}}


def _recode_text(value: Any, encodings: list[str]) -> Any:
    """Decode again, with the first of ``encodings`` that fits, text that was decoded as Latin-1."""
    for encoding in encodings if isinstance(value, str) else ():
        with contextlib.suppress(UnicodeError, LookupError):
            return value.encode("latin-1").decode(encoding)
    return value
