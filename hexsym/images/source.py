"""Image sources: paths, encoded bytes, open files, arrays, Pillow images and band files."""

import contextlib
import functools
import io
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, TypeGuard

from hexsym.images import files
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.paths import FilePath, iterate_paths

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image


@dataclass(frozen=True, init=False)
class BandFiles:
    """A multi-band image stored as separate files on one pixel grid, as satellite scenes are.

    >>> BandFiles(["B04.tif", "B08.tif"]).paths
    ('B04.tif', 'B08.tif')
    """

    paths: tuple[str, ...]

    def __init__(self, paths: Iterable[FilePath]) -> None:
        object.__setattr__(self, "paths", tuple(iterate_paths(paths)))
        if not self.paths:
            raise BadInputError("expected a file for each band, got none")


if TYPE_CHECKING:
    type Reusable = FilePath | bytes | BandFiles | NDArray[Any] | Image
    """A source that can be read repeatedly and pickled."""
    type Source = Reusable | IO[bytes]
    """A path, encoded bytes, a binary file object, a Pillow image, :class:`BandFiles`, or an
    array of shape (height, width[, channels])."""
else:  # An index update without changes must not import NumPy or Pillow.
    Reusable = Source = FilePath | bytes | BandFiles | object

_stream_contents: weakref.WeakKeyDictionary[IO[bytes], bytes] = weakref.WeakKeyDictionary()
"""The bytes read from each live non-seekable stream, since a job may read an image repeatedly."""


def is_pillow_image(source: object) -> TypeGuard[Image]:
    """Return whether ``source`` is a Pillow image, without importing Pillow."""
    return hasattr(source, "getbands")


def is_source(value: object) -> TypeGuard[Source]:
    """Return whether ``value`` is a single image source rather than a collection of them."""
    is_file = isinstance(value, str | bytes | os.PathLike | BandFiles) or hasattr(value, "read")
    return is_file or is_pillow_image(value) or getattr(value, "ndim", 0) in (2, 3)


def make_reusable(source: Source) -> Reusable:
    """Convert an open file to its path or, failing that, its bytes. Other sources are unchanged.

    The file stays open, and a seekable file keeps its position.

    >>> make_reusable(io.BytesIO(b"GIF89a"))
    b'GIF89a'
    """
    file: Any = source
    if isinstance(file, os.PathLike) or not hasattr(file, "read"):
        return file  # type: ignore[no-any-return]
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        name = get_source_name(file)
        raise BadInputError(f'{name} is not open for reading bytes; use mode "rb"')
    if not (hasattr(file, "seekable") and file.seekable()):
        _stream_contents[file] = file.read() or _stream_contents.get(file, b"")
        return _stream_contents[file]
    with contextlib.suppress(OSError, AttributeError, TypeError):
        is_disk_file = type(file) in (io.BufferedReader, io.FileIO)
        if is_disk_file and os.path.samestat(
            os.fstat(file.fileno()), os.stat(os.fspath(file.name))
        ):
            return os.fsdecode(file.name)
    position = file.tell()
    file.seek(0)
    data = file.read()
    file.seek(position)
    return bytes(data)


def copy_source(source: Source) -> Reusable:
    """Copy an in-memory image before it is queued, since a camera may reuse its frame buffer."""
    image: Any = make_reusable(source)
    if is_pillow_image(image):
        with contextlib.suppress(OSError, ValueError):  # The decoder reports the error.
            return image.copy()
    return image.copy() if hasattr(image, "ndim") else image  # type: ignore[no-any-return]


def iter_content_bytes(source: Source) -> Iterator[bytes]:
    """Yield the bytes that identify an image: its files, mask and no-data values, or its pixels."""
    image: Any = make_reusable(source)
    for path in (paths := get_source_paths(image)):
        try:
            for file_path in filter(None, [path, files.find_sidecar(path, files.MASK_SUFFIX)]):
                with files.open_regular_file(file_path) as file:
                    yield from iter(functools.partial(file.read, 1 << 18), b"")
        except OSError as error:
            raise files.make_read_error(path, error) from None
        # Only the no-data values: a GIS adds statistics to the sidecar when it shows the image.
        if nodata_by_band := files.read_sidecar_nodata(path, path):
            yield repr(nodata_by_band).encode()
    if isinstance(image, bytes):
        yield image
    elif is_pillow_image(image):
        metadata = [image.info.get(key) for key in ("exif", "icc_profile", "transparency")]
        try:
            header = f"{image.mode}{image.getpalette()}{image.size}{metadata}"
            yield header.encode() + image.tobytes()
        except (OSError, ValueError) as error:
            raise files.make_read_error(get_source_name(image), error) from None
    elif not paths:
        yield f"{image.dtype.str}{image.shape}".encode() + image.tobytes()


def get_source_size(source: Any) -> int:
    """Return the size in bytes of a reusable source's files or pixels, or 0 if unknown."""
    if is_pillow_image(source):
        return source.width * source.height * len(source.getbands())
    try:
        memory_bytes = len(source) if isinstance(source, bytes) else getattr(source, "nbytes", 0)
        return memory_bytes or sum(map(os.path.getsize, get_source_paths(source)))
    except OSError, ValueError:
        return 0  # The decoder reports the error.


def get_source_paths(source: Source) -> tuple[str, ...]:
    """Return the file paths of ``source``, or an empty tuple if it was not given by path."""
    if isinstance(source, str | os.PathLike):
        return (os.fspath(source),)
    return source.paths if isinstance(source, BandFiles) else ()


def get_source_name(source: Source) -> str:
    """Return the name of ``source`` for messages.

    >>> get_source_name("a.png"), get_source_name(b"GIF89a")
    ('a.png', '<bytes>')
    """
    if paths := get_source_paths(source):
        return paths[0] + (f" (and {len(paths) - 1} more)" if paths[1:] else "")
    if is_pillow_image(source):
        return str(getattr(source, "filename", "") or "<image>")
    if hasattr(source, "read"):
        return name if isinstance(name := getattr(source, "name", None), str) else "<file>"
    return "<bytes>" if isinstance(source, bytes) else "<array>"
