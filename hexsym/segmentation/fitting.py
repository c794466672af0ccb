"""Fitting the pixel classifier's MLP to augmented batches, for given hyperparameters."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.features.extractor import Rows
from hexsym.features.pixel_features import PixelFeatures
from hexsym.learning.folds import Indices
from hexsym.learning.softmax_mlp import SoftmaxMLP
from hexsym.runtime.serialization import stored_keys
from hexsym.segmentation.augmentation import SYMMETRY_COUNT, Augmenter
from hexsym.segmentation.pixel_classifier import fit_discriminant_axes

type ReadBatch = Callable[[slice], tuple[Rows, Rows]]
"""Returns the rows and the weighted targets of a slice of shuffled examples."""

SAMPLE_ROW_COUNT = 4096
_HIDDEN_SIZES, _GREYSCALE_HIDDEN_SIZES = (64, 32), (32, 24)
"""The first size sets most of a map's time. One band has fewer features, and needs fewer units."""
_BATCH_SIZE = 256
_LEARNING_RATE = 6e-3
_MIN_SCALE = 1e-3
_LEARNED_NOISE_FACTOR = 5
"""Backbone columns are many and can identify a location, so they get more noise."""
_MIXUP_FRACTION = 0.25
_SPECTRAL_AXIS_COUNT = 16


@stored_keys(
    level_count="level_count",
    has_coarse_structure="has_coarse_structure",
    symmetry_count="symmetry_count",
    exposure_std="exposure_std",
    noise_std="noise_std",
    weight_decay="weight_decay",
    uses_mixup="uses_mixup",
)
@dataclass(frozen=True)
class Hyperparameters:
    """The settings that validation selects.

    Attributes:
        level_count, has_coarse_structure: As for :class:`.PixelFeatures`.
        symmetry_count: Flips and quarter turns in the augmentation: 8, 2 (left-right) or 1 (none).
        exposure_std: Standard deviation of the augmentation's log contrast and brightness.
        noise_std: Of Gaussian noise on the standardised inputs.
    """

    level_count: int
    has_coarse_structure: bool = True
    symmetry_count: int = SYMMETRY_COUNT
    exposure_std: float = 0
    noise_std: float = 0.1
    weight_decay: float = 0.3
    uses_mixup: bool = True

    def select_features(self, features: PixelFeatures) -> PixelFeatures:
        """Return the extractor of the leading columns of ``features`` that are used."""
        scales = self.level_count, self.has_coarse_structure
        if scales == (features.level_count, features.has_coarse_structure):
            return features
        return replace(features, level_count=scales[0], has_coarse_structure=scales[1])


def compute_class_priors(areas: NDArray[Any]) -> Rows:
    """Return each class's total weight. Annotated area grows with the prior, but sublinearly."""
    roots = np.sqrt(areas).astype(np.float32)
    return np.asarray(roots / roots.sum())


def encode_targets(classes: Indices, class_counts: Indices, priors: Rows) -> Rows:
    """Return one-hot rows, weighted so that classes of ``class_counts`` examples get ``priors``."""
    weights = priors * class_counts.sum() / np.maximum(class_counts, 1)
    return np.diag(weights.astype(np.float32))[classes]


def fit_network(
    read_batch: ReadBatch,
    example_count: int,
    features: PixelFeatures,
    settings: Hyperparameters,
    step_count: int,
    initial: SoftmaxMLP | None = None,
) -> SoftmaxMLP:
    """Return an MLP for unprojected rows of ``features``, or fine-tune ``initial`` slowly."""
    rng, augmenter = np.random.default_rng(0), Augmenter(features)
    sample, sample_targets = read_batch(slice(SAMPLE_ROW_COUNT // 2))
    axes = None
    if settings.level_count or initial:
        offset, scale = _compute_moments(sample, augmenter, settings.symmetry_count)
    else:  # Bands are strongly correlated, and classes often differ where the variance is low.
        axes = fit_discriminant_axes(sample, sample_targets.argmax(axis=1), _SPECTRAL_AXIS_COUNT)
        offset, scale = _compute_moments(sample @ axes.T, augmenter, 1)
        scale[:] = np.sqrt(np.square(scale).mean())
    noise = rng.standard_normal((4 * _BATCH_SIZE, len(offset)), np.float32) * settings.noise_std
    noise[:, np.flatnonzero(np.array(features.column_types) == "learned")] *= _LEARNED_NOISE_FACTOR
    noise -= offset / scale
    batch_count = -(-example_count // _BATCH_SIZE)
    bounds = (np.arange(batch_count + 1) * example_count // batch_count).tolist()

    def iterate_batches() -> Iterator[tuple[Rows, Rows]]:
        for start, stop in itertools.cycle(itertools.pairwise(bounds)):
            rows, targets = read_batch(slice(start, stop))
            if settings.exposure_std:
                changes = rng.standard_normal((len(rows), 2), np.float32) * settings.exposure_std
                rows = augmenter.change_exposure(rows, changes)
            rows = augmenter.apply_symmetry(rows, int(rng.integers(settings.symmetry_count)))
            rows = (rows if axes is None else rows @ axes.T) / scale
            rows += noise[rng.integers(3 * _BATCH_SIZE) :][: len(rows)]
            if settings.uses_mixup:
                _mix_examples(rows, targets, rng)
            yield rows, targets

    if initial:
        network, rate = initial.transform_inputs(-offset / scale, 1 / scale), _LEARNING_RATE / 4
    else:
        is_greyscale = len(features.components) == 1 and not features.backbone
        hidden_sizes = _GREYSCALE_HIDDEN_SIZES if is_greyscale else _HIDDEN_SIZES
        sizes = [len(offset), *hidden_sizes, sample_targets.shape[1]]
        network, rate = SoftmaxMLP.initialise(sizes, rng), _LEARNING_RATE
    network = network.train_batches(iterate_batches(), step_count, rate, settings.weight_decay)
    network = network.transform_inputs(offset, scale)
    if axes is None:
        return network
    return replace(network, weights=[axes.T @ network.weights[0], *network.weights[1:]])


def _compute_moments(rows: Rows, augmenter: Augmenter, symmetry_count: int) -> tuple[Rows, Rows]:
    """Return each column's mean and floored standard deviation over the symmetries of ``rows``."""
    variants = (augmenter.apply_symmetry(rows, index) for index in range(symmetry_count))
    moments = [(variant.mean(axis=0), variant.var(axis=0)) for variant in variants]
    means, variances = np.transpose(moments, (1, 0, 2))
    return means.mean(axis=0), np.sqrt(variances.mean(axis=0) + means.var(axis=0)) + _MIN_SCALE


def _mix_examples(rows: Rows, targets: Rows, rng: np.random.Generator) -> None:
    """Blend some examples in place with up to half of another one (mixup).

    Such mixtures occur on every region border, which sparse annotations omit; without them, a third
    class would be predicted there. A mixture mostly keeps the class that dominates it.
    """
    mixed, partners = rng.integers(len(rows), size=(2, round(_MIXUP_FRACTION * len(rows))))
    fractions = rng.random((len(mixed), 1), np.float32)
    rows[mixed] += fractions / 2 * (rows[partners] - rows[mixed])
    targets[mixed] += np.maximum(fractions - 0.5, 0) * (targets[partners] - targets[mixed])
