"""A backbone's text encoder, stored in an index and run without loading all its weights."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hexsym.backbone.clip import MAX_TOKEN_COUNT, TextEncoder, encode_tokens
from hexsym.backbone.tokenizer import Tokenizer
from hexsym.backbone.weights import Floats, Weights
from hexsym.learning import hdf5
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.serialization import from_record, to_record

_FORMAT = "text encoder", 1
_MAX_CHARACTER_COUNT = 2000
"""More than the encoder's tokens can cover. It bounds the time to tokenise."""


@dataclass(frozen=True)
class _StoredKernels:
    """Stands in for ``Weights.quantised``, reading each slice on demand."""

    read_range: Callable[[int, int], bytes]

    def __getitem__(self, span: slice) -> NDArray[np.int8]:
        return np.frombuffer(self.read_range(span.start, span.stop), np.int8)


def pack_text_encoder(encoder: TextEncoder) -> tuple[NDArray[Any], NDArray[Any]]:
    """Serialise ``encoder`` as its tokenizer and float weights, and its int8 kernels."""
    weights = replace(encoder.weights, quantised=np.empty(0, np.int8))
    tree = {"tokenizer": to_record(encoder.tokenizer), "weights": to_record(weights)}
    return hdf5.pack_raw(*_FORMAT, tree), encoder.weights.quantised


def unpack_text_encoder(data: bytes, read_kernels: Callable[[int, int], bytes]) -> TextEncoder:
    """Invert :func:`pack_text_encoder`. ``read_kernels(start, stop)`` reads its second result."""
    tree = hdf5.unpack_from_toc(data, *_FORMAT)
    kernels = cast("NDArray[np.int8]", _StoredKernels(read_kernels))
    weights = replace(from_record(Weights, tree["weights"]), quantised=kernels)
    return TextEncoder(from_record(Tokenizer, tree["tokenizer"]), weights)


def embed_text(encoder: TextEncoder, text: str) -> tuple[Floats, str | None]:
    """Return the unit embedding of ``text``, and a warning if it is truncated or not in English.

    Raises:
        BadInputError: If ``text`` is blank.
    """
    # Surrogates stand for the bytes of a command line that is not UTF-8.
    text = text.strip()[:_MAX_CHARACTER_COUNT].encode(errors="replace").decode()
    token_ids, warnings = encoder.tokenizer.encode(text), []
    if len(token_ids) <= 2:
        raise BadInputError("text is empty; describe the image, as in 'a dog on a beach'")
    if len(token_ids) > MAX_TOKEN_COUNT:
        del token_ids[MAX_TOKEN_COUNT - 1 : -1]
        warnings.append(f"Only the text's first {MAX_TOKEN_COUNT - 2} tokens (words) were used.")
    if any(c.isalpha() and "LATIN" not in unicodedata.name(c, "") for c in text):
        warnings.append("The text encoder was trained on English; other languages match poorly.")
    return encode_tokens(encoder.weights, token_ids), " ".join(warnings) or None
