"""The trained model and its file format."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.classification.classifier import Classifier
from hexsym.classification.examples import Origin, ReplayBuffer
from hexsym.classification.options import load_scorer
from hexsym.features.descriptor import TILE_SIZES, Descriptor
from hexsym.features.statistics import count_pyramid_levels
from hexsym.features.whole_image import compute_extents, get_learned_features
from hexsym.images.box import Box
from hexsym.learning import hdf5
from hexsym.learning.calibration import Predictions
from hexsym.runtime.errors import BadFileError, BadInputError, DamagedError
from hexsym.runtime.paths import FilePath
from hexsym.runtime.serialization import from_record, to_record

FORMAT_VERSION = 3
_FILE_TYPE = "model"


@dataclass(frozen=True)
class Suspect:
    """A training example that was excluded as a suspected label error.

    Attributes:
        path, box: The image and, for a tile, its position there.
        label: Its training label.
        looks_like: Its predicted label; None for an outlier.
    """

    path: str
    box: Box | None
    label: str
    looks_like: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The result of :func:`hexsym.train`: a feature descriptor and a calibrated classifier.

    Attributes:
        labels: Sorted class names. Class indices follow this order.
        counts: Number of examples of each class.
        false_alarms: Target fraction of in-distribution images that are predicted as unknown.
        members: For the paper's method, the training examples in each cluster.
        suspects: Examples that training excluded. They are not saved.
        sections: Named trees that later stages, such as anomaly detection, store in the same file.
            Each one's "summary" is included in :meth:`summary`.
        kept: Replay buffer of feature rows, for incremental training.
    """

    descriptor: Descriptor
    classifier: Classifier
    labels: tuple[str, ...]
    counts: tuple[int, ...]
    rule: str
    false_alarms: float
    members: tuple[tuple[Origin, ...], ...] = ()
    suspects: tuple[Suspect, ...] = ()
    sections: Mapping[str, hdf5.Tree] = dataclasses.field(default_factory=dict)
    kept: ReplayBuffer | None = None

    def __repr__(self) -> str:
        return f"<Model of {len(self.labels)} classes from {sum(self.counts)} examples>"

    @property
    def shares(self) -> dict[str, float]:
        """Weights of the "classical" features and of each backbone layer. They sum to 1."""
        backbone = get_learned_features(self.descriptor)
        names = ["classical", *(backbone.layers if backbone else ())]
        weights = getattr(self.classifier.scorer, "block_weights", [1.0])
        return dict(zip(names, weights, strict=False))

    def drop_scene_format(self) -> Model:
        """Return a copy that neither converts nor checks a scene's bands, unit and pixel size."""
        return dataclasses.replace(
            self, descriptor=dataclasses.replace(self.descriptor, scene=None)
        )

    def predict(self, tiles: NDArray[Any], valid: NDArray[np.bool_] | None = None) -> Predictions:
        """Classify an array of tiles, shape (n, height, width[, channels]).

        The tiles must be finite and have the data type of the training images. For files or images
        of mixed sizes, use :func:`hexsym.classify`.
        """
        tiles, pixels, min_size = np.asarray(tiles), self.descriptor.pixels, TILE_SIZES[0]
        if tiles.ndim < 3 or min(tiles.shape[1:3]) < min_size:
            raise BadInputError(
                f"expected a stack of tiles of {min_size} x {min_size} or more, got {tiles.shape}"
            )
        if not pixels.matches_dtype(tiles.dtype):
            raise BadInputError(f"expected tiles of {pixels.dtype}, got {tiles.dtype}")
        if tiles.dtype.kind == "f" and not np.isfinite(tiles).all():
            raise BadInputError("tiles contain NaN or infinity; hexsym.classify can mask those")
        rows = self.descriptor.rows(tiles, valid)
        [extent] = compute_extents(self.descriptor, [tiles.shape[1:3]])
        if extent == 1:
            return self.classifier.for_windows.predict(rows)
        return self.classifier.predict(rows, np.full(len(rows), extent))

    def summary(self) -> dict[str, Any]:
        """Return the model's metadata as JSON-serialisable values."""
        pixels = self.descriptor.pixels
        height, width = self.descriptor.window
        backbone = get_learned_features(self.descriptor)
        backbone_summary: dict[str, Any] | None = None
        if backbone:
            backbone_summary = {"whole_images": backbone.whole, "shares": self.shares}
        elif dense := getattr(self.descriptor.extractors[0], "backbone", None):
            backbone_summary = {"layers": list(dense.layers)}
        return {
            "format_version": FORMAT_VERSION,
            "method": self.descriptor.method,
            "rule": self.rule,
            "classes": dict(zip(self.labels, self.counts, strict=True)),
            "images": sum(self.counts),
            "tile": [width, height],
            "channels": pixels.channels,
            "bands": list(pixels.bands or range(1, pixels.channels + 1)),
            "dtype": pixels.dtype,
            "value_range": list(pixels.value_range),
            "rotation_invariant": self.descriptor.rotation_invariant,
            "backbone": backbone_summary,
            "false_alarms": self.false_alarms,
            "held_out": self.classifier.calibration.held_out_count,
        } | {name: section["summary"] for name, section in self.sections.items()}

    def save(self, path: FilePath) -> None:
        """Write the model atomically as HDF5. Only another model file is overwritten."""
        tree = {
            "descriptor": self.descriptor.to_tree(),
            "scorer": self.classifier.scorer.to_tree(),
            **self.classifier.to_tree(),
            "labels": self.labels,
            "counts": self.counts,
            "rule": self.rule,
            "false_alarms": self.false_alarms,
            "members": self.members,
            "sections": dict(self.sections),
            "kept": self.kept and to_record(self.kept),
        }
        hdf5.save(path, _FILE_TYPE, FORMAT_VERSION, tree)

    @classmethod
    def load(cls, path: FilePath) -> Model:
        """Read a model. Raise BadFileError if it is corrupt or needs an unsupported extractor."""
        tree = hdf5.load(path, _FILE_TYPE, FORMAT_VERSION, upgrades={1: _upgrade_format_1, 2: dict})
        try:
            descriptor = Descriptor.from_tree(tree["descriptor"])
            scorer = load_scorer(descriptor.method, tree["scorer"])
            replay_buffer = tree.get("kept") and from_record(ReplayBuffer, tree["kept"])
            classifier = Classifier.from_tree(scorer, tree)
            members = tuple(
                tuple(Origin(name, box and Box(*box)) for name, box in cluster)
                for cluster in tree["members"]
            )
            model = cls(
                descriptor,
                replay_buffer.accept_false_positives(classifier) if replay_buffer else classifier,
                tuple(tree["labels"]),
                tuple(tree["counts"]),
                tree["rule"],
                tree["false_alarms"],
                members,
                sections=tree.get("sections", {}),
                kept=replay_buffer,
            )
            zero_row = np.zeros((1, descriptor.columns), np.float32)
            model.classifier.for_windows.predict(zero_row)
            predictions = model.classifier.predict(zero_row)
            if not predictions.probabilities.shape[1] == len(model.labels) == len(model.counts):
                raise ValueError(f"the class count does not match the labels {model.labels}")
        except BadInputError as error:
            raise BadFileError(path, str(error)) from error
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise DamagedError(path, f"the model is damaged ({error!r})") from error
        return model


def resolve_model(model: Model | FilePath) -> Model:
    """Return ``model``, loading it first if it is a path."""
    return Model.load(model) if isinstance(model, str | os.PathLike) else model


def _upgrade_format_1(tree: hdf5.Tree) -> hdf5.Tree:
    """Add the extractor that the method implied, and rename the scorer's keys."""
    descriptor, scorer = tree["descriptor"], tree.pop("judge")
    name, settings = "interval vector", {}
    if "votes" in scorer:
        scorer["ridge"] = scorer.pop("votes")
        levels = count_pyramid_levels(min(descriptor["window"]))
        name = "texture statistics"
        settings = {"levels": levels, "directed": not descriptor["rotation_invariant"]}
    version = descriptor.pop("features")["edition"]
    descriptor["extractors"] = {"0": {"name": name, "version": version, "settings": settings}}
    return tree | {"scorer": scorer}
