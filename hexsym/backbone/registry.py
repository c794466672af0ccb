"""Registry of backbone architectures, and loading of their checkpoints."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hexsym.backbone.base import Backbone, ReadTensor
from hexsym.backbone.clip import (
    TOKENIZER_SHA256,
    ClipImageEncoder,
    TextEncoder,
    convert_text_encoder,
    encode_tokens,
)
from hexsym.backbone.dinov2 import DinoTransformer
from hexsym.backbone.mobilenet_v3 import MobileNetV3
from hexsym.backbone.tokenizer import Tokenizer
from hexsym.backbone.weights import Floats, Weights
from hexsym.runtime.errors import BadFileError, BadInputError, HexsymError
from hexsym.runtime.memory import MIB
from hexsym.runtime.paths import FilePath

BACKBONES: dict[str, type[Backbone]] = {
    "mobilenet": MobileNetV3,
    "dinov2": DinoTransformer,
    "clip": ClipImageEncoder,
}
"""The architectures, by the name that ``--backbone`` takes."""
TEXT_BACKBONE = ClipImageEncoder.descriptor_type
"""The name and descriptor type of the backbone that has a text encoder."""

_FILE_NAME, _TOKENIZER_FILE_NAME = "model.safetensors", "tokenizer.json"
_MAX_UNKNOWN_FILE_BYTES = 768 * MIB
_MISSING_EXTRA = "reading a backbone needs an extra: pip install 'hexsym[backbone]'"


def get_architecture(weights: Weights) -> type[Backbone]:
    """Return the architecture of ``weights``; raise ``BadInputError`` if it is not registered."""
    for architecture in BACKBONES.values():
        if any(name == architecture.marker_layer for name, _ in weights.shapes):
            return architecture
    raise BadInputError(f"its backbone is none of: {', '.join(BACKBONES)}; upgrade hexsym")


def load_weights(source: FilePath) -> Weights:
    """Convert the checkpoint of a name in :data:`BACKBONES`, or a safetensors file.

    A file's architecture is detected from its tensor names. It must expect the same input
    normalisation as that architecture's published checkpoint.
    """
    with _open_checkpoint(resolve_checkpoint(source)) as (names, read_tensor):
        architecture = next((a for a in BACKBONES.values() if a.marker_tensor in names), None)
        if architecture is None:
            raise ValueError("unknown tensor names")
        if unsupported := names.intersection(architecture.unsupported_tensors):
            raise ValueError(f"a variant with the tensor {min(unsupported)}")
        weights = Weights.from_layers(architecture.convert_checkpoint(read_tensor))
        blank = np.zeros((1, *[2 * architecture.size_multiple] * 2, 3), np.float32)
        architecture(weights.unpack_layers()).forward(blank, [architecture.embedding_layer])
    return weights


def load_text_encoder(source: FilePath) -> TextEncoder:
    """Convert the text encoder of a CLIP checkpoint. A file needs ``tokenizer.json`` beside it."""
    path = resolve_checkpoint(source)
    tokenizer_path = os.path.join(os.path.dirname(path), _TOKENIZER_FILE_NAME)
    if isinstance(source, str) and source in BACKBONES:
        checkpoint = BACKBONES[source].checkpoint
        tokenizer_path = _download_file(checkpoint.repository, _TOKENIZER_FILE_NAME)
        _verify_digest(tokenizer_path, TOKENIZER_SHA256, checkpoint.repository)
    try:
        tokenizer = Tokenizer.from_json(Path(tokenizer_path).read_bytes())
        token_ids = tokenizer.encode("a photo")
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = f"text search needs the checkpoint's tokenizer at this path ({error})"
        raise BadFileError(tokenizer_path, cause) from None
    with _open_checkpoint(path) as (_, read_tensor):
        weights = Weights.from_layers(convert_text_encoder(read_tensor, tokenizer.token_count))
        encode_tokens(weights, token_ids)
    return TextEncoder(tokenizer, weights)


@contextlib.contextmanager
def _open_checkpoint(path: str) -> Iterator[tuple[set[str], ReadTensor]]:
    """Yield a file's tensor names and a reader. Conversion errors become ``BadFileError``."""
    try:
        from safetensors import SafetensorError, safe_open
    except ImportError:
        raise HexsymError(_MISSING_EXTRA) from None

    def read_tensor(name: str, rows: slice | None = None) -> Floats:
        # Reopened for each tensor: pages of the memory map stay resident while it is open.
        with safe_open(path, "np") as file:
            tensor = file.get_slice(name)[rows] if rows else file.get_tensor(name)
        return np.asarray(tensor, np.float32)

    try:
        with safe_open(path, "np") as file:
            names = set(file.keys())
        with np.errstate(all="ignore"):
            yield names, read_tensor
    except (SafetensorError, ValueError, TypeError, IndexError) as error:
        cause = f"not the weights of {' or '.join(BACKBONES)} as safetensors ({error})"
        raise BadFileError(path, cause) from None


def resolve_checkpoint(source: FilePath) -> str:
    """Return the path of a checkpoint, downloading a name's once, and verify any known digest."""
    named = BACKBONES.get(source) if isinstance(source, str) else None
    path = _download_file(named.checkpoint.repository, _FILE_NAME) if named else os.fspath(source)
    if not os.path.isfile(path):
        raise BadFileError(path, f"no such file; a backbone is a file or {' or '.join(BACKBONES)}")
    size = os.path.getsize(path)
    # A file of a published size is a copy, or a variant that expects another normalisation.
    by_size = {backbone.checkpoint.size: backbone.checkpoint for backbone in BACKBONES.values()}
    expected = named.checkpoint if named else by_size.get(size)
    if not expected and size > _MAX_UNKNOWN_FILE_BYTES:
        limit = _MAX_UNKNOWN_FILE_BYTES // MIB
        raise BadFileError(path, f"not a backbone: {size // MIB} MiB exceeds {limit} MiB")
    _verify_digest(path, *((expected.sha256, expected.repository) if expected else ("", "")))
    return path


def _verify_digest(path: str, sha256: str, repository: str) -> None:
    """Raise ``BadFileError`` if ``path`` is unreadable, or its digest differs from ``sha256``."""
    import hashlib  # OpenSSL takes 3 MiB, which inference does not need.

    try:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadFileError(path, f"cannot read the backbone: {error.strerror}") from None
    if sha256 and digest != sha256:
        cause = f"corrupt, or not {repository}: its hash differs; delete and refetch it"
        raise BadFileError(os.path.realpath(path), cause)


def _download_file(repository: str, file_name: str) -> str:
    import logging

    try:
        import huggingface_hub
        from huggingface_hub import constants
    except ImportError:
        raise HexsymError(_MISSING_EXTRA) from None

    # The library's own cache lookup would import its HTTP client, which takes 20 MiB.
    cache = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    if cached := sorted(filter(os.path.isfile, cache.glob(f"snapshots/*/{file_name}"))):
        return str(cached[0])
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)  # It would log each retry.
    try:
        return str(huggingface_hub.hf_hub_download(repository, file_name))
    except Exception as error:  # From the hub, its HTTP library or the file system.
        raise HexsymError(
            f"cannot fetch {repository} ({type(error).__name__}); check the network, "
            f"or copy its {file_name} here and pass the path of {_FILE_NAME} as the backbone"
        ) from error
    finally:
        logger.setLevel(level)
