"""Feature tables: a stream of one row per image, and its output as CSV, JSON lines or HDF5."""

import csv
import functools
import io
import itertools
import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hexsym.features.descriptor import Descriptor, choose_descriptor, subsample_sources
from hexsym.features.glcm_features import BandSelection, CooccurrenceFeatures, get_bound_names
from hexsym.features.tiling import (
    BATCH_TILE_COUNT,
    apply_to_each,
    estimate_tile_count,
    iterate_rows,
    iterate_sources,
)
from hexsym.features.whole_image import add_backbone, describe_whole_images
from hexsym.images.raster import open_raster
from hexsym.images.source import Source, get_source_name, is_source
from hexsym.images.value_range import ValueRange
from hexsym.learning.estimator import check_positive_integers
from hexsym.learning.hdf5 import Tree, contains_arrays
from hexsym.runtime.errors import BadFileError, BadInputError
from hexsym.runtime.job import Job
from hexsym.runtime.outputs import check_output, write_output
from hexsym.runtime.paths import FilePath
from hexsym.texture.measures import HARALICK, validate_measures
from hexsym.texture.quantisation import validate_levels, validate_value_range

_DEFAULT_LEVELS = {"haralick": 32, "paper": 256}
_HDF5_FORMAT_VERSION = 1
_FORMULA_PREFIXES = ("=", "+", "-", "@")


@dataclass(frozen=True)
class FeatureTable:
    """One feature vector per image, computed lazily as ``rows`` is iterated, once.

    Attributes:
        columns: The column names.
        settings: All JSON-serialisable settings that determine the values.
        rows: Pairs of an image's path, or ``<array>``, and its feature vector.
    """

    columns: list[str]
    settings: dict[str, Any]
    rows: Iterator[tuple[str, NDArray[Any]]]


class _PixelType(NamedTuple):
    channels: int
    dtype: str


def extract_features(
    images: Source | Iterable[Source],
    *,
    method: str | Descriptor = "default",
    levels: int | None = None,
    value_range: ValueRange | None = None,
    distance: int | None = None,
    measures: Sequence[str] | None = None,
    bands: Sequence[int] | None = None,
    backbone: FilePath | None = None,
    job: Job | None = None,
) -> FeatureTable:
    """Extract features from an image, a directory or an iterable of them, lazily and in order.

    Args:
        method: "haralick" gives each measure's mean and range over four angles, "paper" the
            paper's intervals, and "default" the intervals that :func:`hexsym.train` would use.
            Those depend on the images; pass a model's ``descriptor`` to fix them.
        levels: Number of grey levels; by default 32 for "haralick" and 256 for "paper".
        value_range: The range that is quantised; by default 0 to 255 for uint8. For other dtypes
            the default covers all the images and takes an extra pass, so an iterator of such
            images requires this argument.
        distance: Pixel pair distance; by default 1.
        measures: Names from :data:`hexsym.texture.MEASURES`; by default Haralick's 13.
        bands: 1-based band numbers. By default "haralick" and "paper" use the luma of an RGB
            image, and each band of other rasters separately.
        backbone: Name or safetensors file of a pretrained network whose columns are appended.

    >>> stripes = np.tile(np.uint8([0, 255]), (8, 4))
    >>> table = extract_features(stripes, method="haralick", levels=2, measures=["contrast"])
    >>> table.columns, list(table.rows)
    (['contrast', 'contrast_range'], [('<array>', array([0.75, 1.  ]))])
    """
    job = job or Job()
    if isinstance(images, Iterable) and not (isinstance(images, Sized) or is_source(images)):
        images = iter(images)
    if isinstance(method, Descriptor):
        reject_options("a model's descriptor", bands=bands, backbone=backbone)
    elif method not in ("default", *_DEFAULT_LEVELS):
        raise BadInputError(f"expected the method default, paper or haralick, got {method!r}")
    elif method != "default":
        reject_options(f"the method {method}", backbone=backbone)
    if method != "haralick":
        reject_options("intervals", measures=measures)
    if isinstance(method, Descriptor) or method == "default":
        glcm_options = {"levels": levels, "value_range": value_range, "distance": distance}
        reject_options("the default descriptor", **glcm_options)
        sample, sources = _sample_sources(images, job)
        if not isinstance(method, Descriptor):
            sample_sources = [source for source, _ in sample]
            method = choose_descriptor(sample_sources, bands=bands)
            method = method if backbone is None else add_backbone(method, backbone, sample_sources)
        return _create_descriptor_table(method, sources, job)

    levels, distance = resolve_glcm_options(method, levels, distance)
    validate_value_range(value_range)
    names = validate_measures(measures or HARALICK) if method == "haralick" else None
    sample, sources = _sample_sources(images, job)
    [(channels, _)] = Counter(pixel_type.channels for _, pixel_type in sample).most_common(1)
    planes = BandSelection.from_channels(channels, bands)
    ranges = {"any": value_range} if value_range else {"uint8": (0.0, 255.0)}
    if not value_range and any(pixel_type.dtype != "uint8" for _, pixel_type in sample):
        if isinstance(images, Iterator):
            dtype = sample[0][1].dtype
            raise BadInputError(f"a stream of {dtype} images needs a range of values, like 0,4095")
        sources = _estimate_value_ranges(planes, sources, ranges, job)
    features = CooccurrenceFeatures(planes, names, levels, distance, ranges)
    settings = {"levels": levels, "distance": distance, "bands": planes.bands, "ranges": ranges}
    rows = iterate_rows(features.describe_images, sources, job)
    named_rows = ((get_source_name(source), row) for source, row in rows)
    return FeatureTable(features.columns, {"method": method, **settings}, named_rows)


def resolve_glcm_options(method: str, levels: int | None, distance: int | None) -> tuple[int, int]:
    """Return ``levels`` and ``distance``, validated, with the defaults of ``method`` for None."""
    levels = _DEFAULT_LEVELS[method] if levels is None else levels
    distance = 1 if distance is None else distance
    validate_levels(levels)
    check_positive_integers(distance=distance)
    return levels, distance


def reject_options(subject: str, **options: object) -> None:
    """Raise ``BadInputError`` if any of ``options``, which ``subject`` ignores, is not None."""
    if given := [name.replace("_", " ") for name, value in options.items() if value is not None]:
        raise BadInputError(f"{' and '.join(given)} cannot be chosen for {subject}")


def report_value_range(job: Job, dtype: str, value_range: ValueRange) -> None:
    """Report the value range that was estimated from the data."""
    low, high = value_range
    job.note(f"Read {dtype} pixels as {low:g} to {high:g}; give a range to compare between runs.")


def _sample_sources(
    images: Source | Iterable[Source], job: Job
) -> tuple[list[tuple[Source, _PixelType]], Iterable[Source]]:
    """Return a sample of readable images, and all images. An iterator is read to its first only."""
    sources = iterate_sources(images, job)
    if not isinstance(images, Iterator):
        source_list = list(sources)
        candidates = subsample_sources(source_list)
        probed = zip(candidates, apply_to_each(_read_pixel_type, candidates), strict=True)
        if sample := [(source, item) for source, item in probed if isinstance(item, _PixelType)]:
            return sample, source_list
        sources = iter(source_list)
    for source in sources:
        try:
            return [(source, _read_pixel_type(source))], itertools.chain([source], sources)
        except BadFileError as error:
            job.problem(error)
    raise BadInputError("found no image to describe")


def _read_pixel_type(source: Source) -> _PixelType:
    with open_raster(source) as raster:
        return _PixelType(raster.channels, raster.dtype.name)


def _estimate_value_ranges(
    planes: BandSelection, sources: Iterable[Source], ranges: dict[str, ValueRange], job: Job
) -> list[Source]:
    """Extend each dtype's entry in ``ranges`` to cover all images; return the readable ones."""
    readable = []
    read_ranges = functools.partial(apply_to_each, functools.partial(_read_value_range, planes))
    for source, (dtype, image_range) in job.map(
        read_ranges, sources, batch=BATCH_TILE_COUNT, weigh=estimate_tile_count, task="Surveying"
    ):
        readable.append(source)
        low, high = ranges.get(dtype, image_range)
        ranges[dtype] = min(low, image_range[0]), max(high, image_range[1])
    for dtype in sorted(ranges.keys() - {"uint8"}):
        report_value_range(job, dtype, ranges[dtype])
    return readable


def _read_value_range(planes: BandSelection, source: Source) -> tuple[str, ValueRange]:
    with open_raster(source) as raster:
        planes.prepare_raster(raster)
        return raster.dtype.name, planes.estimate_value_range(raster)


def _create_descriptor_table(
    descriptor: Descriptor, sources: Iterable[Source], job: Job
) -> FeatureTable:
    # Conversion to intervals only permutes and repeats columns, so it is applied to their indices.
    order = descriptor.intervals(np.arange(descriptor.columns)[None]).table[0].astype(np.intp)
    rows = iterate_rows(functools.partial(describe_whole_images, descriptor), sources, job)
    return FeatureTable(
        get_bound_names(descriptor.names),
        _drop_arrays(descriptor.to_tree()),
        ((get_source_name(source), row[order]) for source, row in rows),
    )


def _drop_arrays(tree: Tree) -> Tree:
    """Return ``tree`` without arrays, such as weights. Their digest is kept."""
    return {
        name: _drop_arrays(value) if isinstance(value, dict) else value
        for name, value in tree.items()
        if isinstance(value, dict) or not contains_arrays(value)
    }


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to ``text`` if a spreadsheet would evaluate it as a formula.

    >>> escape_formula("=1+1.png"), escape_formula("a=1.png")
    ("'=1+1.png", 'a=1.png')
    """
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text


def format_csv_lines(table: FeatureTable) -> Iterator[str]:
    """Yield a header, then a line for each image."""

    def format_line(cells: list[str | float]) -> str:
        buffer = io.StringIO()
        # Always quoted: a spreadsheet that splits at semicolons must not split a name.
        csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC, lineterminator="").writerow(cells)
        return buffer.getvalue()

    yield ",".join(["path", *table.columns])
    for path, row in table.rows:
        yield format_line([escape_formula(path), *row.tolist()])


def format_json_lines(table: FeatureTable) -> Iterator[str]:
    """Yield an object for each image: its ``path`` and each column, with null for NaN."""
    for path, row in table.rows:
        values = [None if math.isnan(value) else value for value in row.tolist()]
        yield json.dumps(dict(zip(["path", *table.columns], [path, *values], strict=True)))


def write_features(table: FeatureTable, path: FilePath) -> int:
    """Write ``table`` atomically, in the format of the extension of ``path``; return the row count.

    An HDF5 file has the datasets ``features`` (images, columns), ``paths`` and ``columns``, and
    the table's settings as JSON in the attribute ``settings``.
    """
    write = get_table_writer(path)
    with write_output(path, "table") as file:
        return write(table, file)


def get_table_writer(path: FilePath) -> Callable[[FeatureTable, BinaryIO], int]:
    """Validate ``path`` and return the writer for its extension. Call it early, to fail fast."""
    writers: dict[str, Callable[[FeatureTable, BinaryIO], int]] = {
        ".csv": lambda table, file: _write_lines(format_csv_lines(table), file) - 1,
        ".jsonl": lambda table, file: _write_lines(format_json_lines(table), file),
        ".h5": _write_hdf5,
        ".hdf5": _write_hdf5,
    }
    extension = os.path.splitext(path)[1].lower()
    if extension not in writers:
        raise BadFileError(path, f"a table's name must end in one of {', '.join(writers)}")
    check_output(path, "table")
    return writers[extension]


def _encode_text(text: str) -> bytes:
    """Encode ``text`` as UTF-8, escaping the surrogates of an undecodable file name."""
    return text.encode(errors="backslashreplace")


def _write_lines(lines: Iterator[str], file: BinaryIO) -> int:
    return sum(file.write(_encode_text(line + "\n")) > 0 for line in lines)


def _write_hdf5(table: FeatureTable, file: BinaryIO) -> int:
    """Spool the rows to count them. h5py can crash on a full disk, so it writes only the layout."""
    import h5py

    directory = os.path.dirname(file.name)
    with TemporaryFile(dir=directory) as row_spool, TemporaryFile(dir=directory) as path_spool:
        row_count, max_length, dtype = 0, 1, "<f8"
        for path, row in table.rows:
            row_spool.write(row.tobytes())
            path_spool.write((name := _encode_text(path)).hex().encode() + b"\n")
            row_count, max_length, dtype = row_count + 1, max(max_length, len(name)), row.dtype.str
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        with h5py.File(file, "w", libver=("v110", "v110")) as root:
            root.attrs.update(format="hexsym features", version=_HDF5_FORMAT_VERSION)
            root.attrs["settings"] = json.dumps(table.settings, default=lambda item: item.tolist())
            root["columns"] = table.columns
            reserve = functools.partial(root.create_dataset, dcpl=properties, fill_time="never")
            features = reserve("features", (row_count, len(table.columns)), dtype)
            paths = reserve("paths", (row_count,), h5py.string_dtype(length=max_length))
            features_offset, paths_offset = features.id.get_offset(), paths.id.get_offset()
        if row_count:
            row_spool.seek(0)
            file.seek(features_offset)
            shutil.copyfileobj(row_spool, file)
            path_spool.seek(0)
            file.seek(paths_offset)
            names = (bytes.fromhex(line.decode()) for line in path_spool)
            file.writelines(name.ljust(max_length, b"\0") for name in names)
    return row_count
