"""Byte-pair encoding with the ``tokenizers`` library, restricted to the merges that a text can use.

Compiling all 49,000 merges takes 0.2 s and 45 MiB, more than the rest of a query. A merge can
apply only if its result is a substring of the text, so omitting the others changes no token.
"""

import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hexsym.runtime.errors import HexsymError
from hexsym.runtime.serialization import stored_keys


@stored_keys(configuration="configuration", merges="merges", merged_ids="merged_ids")
@dataclass(frozen=True)
class Tokenizer:
    """A byte-level BPE tokenizer.

    Attributes:
        configuration: The content of ``tokenizer.json`` without the merges and their tokens.
        merges: UTF-8 lines of two tokens separated by a space, in order of priority.
        merged_ids: The id of each merge's result.
    """

    configuration: dict[str, Any]
    merges: NDArray[np.uint8]
    merged_ids: NDArray[np.int32]

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        """Convert the content of a ``tokenizer.json``."""
        configuration = json.loads(data)
        model = configuration["model"]
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        merged_ids = np.array([model["vocab"].pop(pair.replace(" ", "")) for pair in merges], "<i4")
        model["merges"] = []
        return cls(configuration, np.frombuffer("\n".join(merges).encode(), np.uint8), merged_ids)

    @property
    def token_count(self) -> int:
        return len(self.configuration["model"]["vocab"]) + len(self.merged_ids)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of ``text``, between the start and end tokens."""
        vocabulary, merges = dict(self.configuration["model"]["vocab"]), []
        byte_tokens = {token_id: token for token, token_id in vocabulary.items()}
        unmerged = "".join(byte_tokens[n] for n in self._run_library(text, vocabulary, []))
        lines = self.merges.tobytes().decode()
        pairs = lines.split("\n")
        for index, token in enumerate(lines.replace(" ", "").split("\n")):
            if token in unmerged:
                vocabulary[token] = int(self.merged_ids[index])
                merges.append(pairs[index].split(" "))
        return self._run_library(text, vocabulary, merges)

    def _run_library(self, text: str, vocabulary: dict[str, int], merges: list[Any]) -> list[int]:
        try:
            import tokenizers
        except ImportError:
            raise HexsymError(
                "text search needs an extra: pip install 'hexsym[backbone]'"
            ) from None
        model = self.configuration["model"] | {"vocab": vocabulary, "merges": merges}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(self.configuration | {"model": model}))
        return list(tokenizer.compile().encode(text).ids)
