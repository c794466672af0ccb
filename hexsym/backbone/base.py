"""The interface of a backbone: what an architecture declares, and what it computes."""

import abc
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from hexsym.backbone.weights import Floats, Layer
from hexsym.runtime.errors import BadInputError

type Task = Literal["features", "classification", "inspection", "retrieval", "segmentation"]
type ReadTensor = Callable[..., Floats]
"""Returns a checkpoint's tensor as float32, given its name and optionally a slice of its rows."""


class Checkpoint(NamedTuple):
    """A repository on the Hugging Face Hub, and the size and digest of its safetensors file."""

    repository: str
    size: int
    sha256: str


class Preset(NamedTuple):
    """The ``layers`` that suit a task, shallowest first, and the input's ``side`` in pixels."""

    layers: tuple[str, ...]
    side: int = 224


class Backbone(abc.ABC):
    """A pretrained network. A subclass and an entry in ``registry.BACKBONES`` add an architecture.

    Attributes:
        checkpoint: The published weights.
        marker_tensor, marker_layer: A name in a checkpoint, and one in the converted weights, that
            no other architecture has. Files do not store the architecture's name.
        unsupported_tensors: Names that occur only in variants that the class cannot run.
        descriptor_type: The name of its rows in an index, which holds one backbone of each type.
        strides: Stride in input pixels of each spatial layer, shallowest first.
        embedding_layer: The layer that gives one vector for the whole image.
        presets: The layers and input size for each task. Classification takes two spatial layers
            and then the embedding; inspection uses spatial layers only.
        whole_image_side: The input size for classifying photographs, which are not tiled.
        image_batch_pixels: Input pixels per forward pass when indexing.
        stretches_images: Whether indexed images are stretched to a square, so any share a batch.
        input_mean, input_std: The RGB normalisation, which :meth:`forward` applies.
        size_multiple: Input sizes are rounded to a multiple of this, such as the patch size.
    """

    checkpoint: ClassVar[Checkpoint]
    marker_tensor: ClassVar[str]
    marker_layer: ClassVar[str]
    unsupported_tensors: ClassVar[tuple[str, ...]] = ()
    descriptor_type: ClassVar[str] = "backbone"
    strides: ClassVar[Mapping[str, int]]
    embedding_layer: ClassVar[str]
    presets: ClassVar[Mapping[Task, Preset]]
    whole_image_side: ClassVar[int] = 256
    image_batch_pixels: ClassVar[int] = 2 * 208**2
    stretches_images: ClassVar[bool] = False
    input_mean: ClassVar[Floats]
    input_std: ClassVar[Floats]
    size_multiple: ClassVar[int]

    def __init__(self, layers: Mapping[str, Layer]) -> None:
        self._layers = dict(layers)

    @classmethod
    @abc.abstractmethod
    def convert_checkpoint(cls, read_tensor: ReadTensor) -> Iterator[tuple[str, Layer]]:
        """Yield the constructor's named layers as float32, one at a time to bound memory."""

    @classmethod
    @abc.abstractmethod
    def estimate_memory(cls, weight_count: int, side: int) -> int:
        """Return the peak bytes of a forward pass on inputs of about ``side`` x ``side`` pixels."""

    @abc.abstractmethod
    def _forward(self, images: Floats, layers: list[str], centred: bool) -> dict[str, Floats]:
        """Implement :meth:`forward`. ``layers`` are valid and sorted by depth."""

    def forward(
        self, images: Floats, layers: Collection[str], *, centred: bool = False
    ) -> dict[str, Floats]:
        """Return ``layers`` for sRGB ``images`` (n, height, width, 3) in 0..1; run no deeper ones.

        A spatial layer is (n, ceil(height / stride), ceil(width / stride), channels), and the
        embedding is (n, channels). If ``centred``, an embedding that is pooled gives more weight to
        the centre, where a photograph's subject usually is. The caller may modify the results.
        """
        names = [*self.strides, self.embedding_layer]
        if not layers or not set(layers) <= set(names):
            raise BadInputError(f"expected layers among {', '.join(names)}, got {list(layers)}")
        return self._forward(images, [name for name in names if name in layers], centred)

    def compute_grid_input_size(self, length: float) -> int:
        """Return the input length nearest to ``length`` that suits :meth:`align_grid`."""
        stride = max(self.strides.values())
        return max(round(length / stride), 1) * stride

    def align_grid(self, grid: Floats) -> Floats:
        """Return a layer (rows, columns, channels) as cells that tile the input, as patches do."""
        return grid


def global_average_pool(grids: Floats, *, centred: bool = False) -> Floats:
    """Average ``grids`` (n, rows, columns, channels) spatially; sine-weighted if ``centred``."""
    if centred:
        vertical, horizontal = (np.sin(np.pi * (np.arange(n) + 0.5) / n) for n in grids.shape[1:3])
        window = np.outer(vertical / vertical.mean(), horizontal / horizontal.mean())
        grids = grids * window.astype(np.float32)[..., None]
    count = grids.shape[1] * grids.shape[2]
    return np.asarray(np.full(count, 1 / count, np.float32) @ grids.reshape(len(grids), count, -1))
