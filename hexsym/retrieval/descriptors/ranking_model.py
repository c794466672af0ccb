"""The model fitted to a collection: embedding, hash hyperplanes, ECM groups and categories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hexsym.learning import hdf5
from hexsym.learning.distances import normalise_rows
from hexsym.learning.ecm import ECM
from hexsym.learning.metric import Floats, compute_class_means
from hexsym.retrieval.descriptors.embedding import PARTS, Embedding, fit_embedding
from hexsym.retrieval.descriptors.extractor_rows import GroupWidths
from hexsym.retrieval.descriptors.records import (
    NO_CATEGORY,
    ImageDescriptors,
    PartLayout,
    Regions,
    Signatures,
    make_signature_dtype,
    quantise_vectors,
    read_description,
)
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.memory import ignore_underflow
from hexsym.runtime.serialization import to_record

if TYPE_CHECKING:
    from hexsym.learning.evidential import ClusterFusion

TRAINING_SAMPLE_SIZE = 1000
"""Maximum number of training images. More cost time and memory, and gain little."""
_FORMAT = "search model", 2
_GROUP_DIMENSION, _MAX_GROUP_COUNT = 24, 16
_CATEGORY_DIMENSION, _RIDGE, _PRIOR_EXAMPLE_COUNT = 128, 1.0, 5
_FUSION_NEIGHBOUR_COUNT, _MAX_FUSION_CLUSTERS = 9, 64
_REGION_SAMPLE_SIZE = 250
_HASHED_DIMENSION = 96
"""Only the leading components are hashed, because neighbours agree most in them."""


def _upgrade_version_1(tree: hdf5.Tree) -> hdf5.Tree:
    """Add the block and part names, which were fixed in version 1."""
    blocks = ["colours", "colour layout", "covariance", "upright", "turned", "grey", "layout"]
    blocks += ["patterns", "turned patterns"]
    tree["embedding"].update(blocks=blocks, extractors={}, parts=["overall", "colour", "shape"])
    return tree


@dataclass(frozen=True)
class RankingModel:
    """Encodes descriptions as signatures."""

    embedding: Embedding
    planes: dict[str, Floats]
    groups: ECM
    categories: CategoryClassifier | None

    @property
    def parts(self) -> PartLayout:
        """The layout of this model's signatures."""
        return [
            (part, len(self.embedding.projections[part].scales), self.planes[part].shape[1] // 64)
            for part in self.embedding.parts
        ]

    @ignore_underflow()
    def compute_signatures(
        self, descriptions: Sequence[ImageDescriptors], labels: Sequence[str | None] | None = None
    ) -> Signatures:
        """Encode one or more ``descriptions``. A known label overrides the predicted category."""
        signatures = np.zeros(len(descriptions), make_signature_dtype(self.parts))
        vectors = self.embedding.transform(descriptions)
        for part, rows in vectors.items():
            signatures[part] = quantise_vectors(rows)
            signatures[f"{part}_codes"] = hash_vectors(rows, self.planes[part])
        regions = np.stack([read_description(image)["regions"] for image in descriptions])
        signatures["regions"] = regions
        signatures["region_codes"] = hash_regions(regions, self.planes["regions"])
        assign_groups(self.groups, vectors["overall"], signatures)
        signatures["category"] = NO_CATEGORY
        if self.categories:
            probabilities = self.categories.predict_proba(vectors["overall"], labels or ())
            _store_predictions(signatures, "category", probabilities)
        return signatures

    def to_bytes(self, *, raw: bool = False) -> bytes:
        """Serialise as an HDF5 file or, if ``raw``, as raw arrays with a table of contents."""
        tree = {
            "embedding": to_record(self.embedding),
            "planes": self.planes,
            "groups": self.groups.to_tree(),
            "categories": self.categories and self.categories.to_tree(),
        }
        return hdf5.pack_with_toc(*_FORMAT, tree, raw=raw)

    @classmethod
    def from_bytes(cls, data: bytes) -> RankingModel:
        """Invert :meth:`to_bytes`."""
        tree = hdf5.unpack_from_toc(data, *_FORMAT, upgrades={1: _upgrade_version_1})
        embedding, groups = Embedding.from_tree(tree["embedding"]), ECM.from_tree(tree["groups"])
        categories = tree["categories"] and CategoryClassifier.from_tree(tree["categories"])
        return cls(embedding, tree["planes"], groups, categories)


def assign_groups(groups: ECM, vectors: Floats, signatures: Signatures) -> None:
    """Write each image's most probable group, and its probability, into ``signatures``."""
    points = normalise_rows(vectors[:, :_GROUP_DIMENSION])
    _store_predictions(signatures, "group", groups.predict_proba(points))


def _store_predictions(signatures: Signatures, field: str, probabilities: NDArray[Any]) -> None:
    signatures[field] = probabilities.argmax(axis=1)
    signatures[f"{field}_probability"] = np.rint(255 * probabilities.max(axis=1))


@ignore_underflow()
def fit_ranking_model(
    descriptions: Sequence[ImageDescriptors],
    labels: Sequence[str | None] | None = None,
    *,
    weights: Mapping[str, float] | None = None,
    group_widths: GroupWidths | None = None,
) -> RankingModel:
    """Fit a ranking model, deterministically, to a sample of a collection.

    Args:
        descriptions: One or more, in an order independent of their content. Extractor rows that
            most of them have become further blocks.
        labels: Each image's category, or None.
        weights: Overrides for the weights in ``BLOCKS``; 0 disables a block.
        group_widths: Column groups of each extractor's row; by default a row is one group.

    >>> from hexsym.images.picture import read_picture
    >>> from hexsym.retrieval.descriptors.extraction import compute_descriptions
    >>> images = [read_picture(np.full((9, 9), level, np.uint8)) for level in (0, 30, 250)]
    >>> descriptions = compute_descriptions(images)
    >>> model = fit_ranking_model(descriptions, ["dark", None, "light"])
    >>> model.compute_signatures(descriptions)["category"].tolist()
    [0, 0, 1]
    """
    if not descriptions:
        raise BadInputError("descriptions is empty; expected at least one")
    embedding, vectors = fit_embedding(descriptions, weights or {}, group_widths or {})
    planes, groups = _draw_hyperplanes(descriptions), fit_groups(vectors)
    return RankingModel(embedding, planes, groups, fit_categories(vectors, labels or ()))


def fit_groups(vectors: Floats) -> ECM:
    """Cluster ``vectors`` (images, n) by evidential c-means into √images / 2 groups, at most 16."""
    group_count = min(_MAX_GROUP_COUNT, max(1, round(len(vectors) ** 0.5 / 2)))
    clustering = ECM(
        n_clusters=group_count, alpha=2, beta=1.3, max_set_size=2, n_init=1, max_iter=15, tol=1e-3
    )
    return clustering.fit(normalise_rows(vectors[:, :_GROUP_DIMENSION]))


@dataclass(frozen=True)
class CategoryClassifier:
    """Predicts categories by ridge regression followed by evidential fusion.

    Attributes:
        names: The sorted labels.
        axes: Regression weights from a unit embedding to the categories' target vectors.
    """

    names: list[str]
    axes: Floats
    fusion: ClusterFusion

    def predict_proba(self, vectors: Floats, labels: Sequence[str | None] = ()) -> NDArray[Any]:
        """Return probabilities (images, categories), one-hot where ``labels`` has a category."""
        points = normalise_rows(normalise_rows(vectors) @ self.axes)
        probabilities = self.fusion.predict_proba(points)
        for row, label in zip(probabilities, labels, strict=False):
            if label in self.names:
                row[:] = np.arange(len(row)) == self.names.index(label)
        return probabilities

    def to_tree(self) -> hdf5.Tree:
        return {"names": self.names, "axes": self.axes, "fusion": self.fusion.to_tree()}

    @classmethod
    def from_tree(cls, tree: hdf5.Tree) -> CategoryClassifier:
        from hexsym.learning.evidential import ClusterFusion

        return cls(tree["names"], tree["axes"], ClusterFusion.from_tree(tree["fusion"]))


def fit_categories(vectors: Floats, labels: Sequence[str | None]) -> CategoryClassifier | None:
    """Fit a classifier to the labelled rows of ``vectors``; return None if there are none."""
    from hexsym.learning.evidential import ClusterFusion

    names = sorted({label for label in labels if label is not None})
    if not names:
        return None
    label_indices = {name: index for index, name in enumerate(names)}
    classes = np.array([label_indices[label] for label in labels if label is not None])
    rows = normalise_rows(vectors[[label is not None for label in labels]])
    targets = np.linalg.svd(compute_class_means(rows, classes), full_matrices=False).U
    targets = targets[:, :_CATEGORY_DIMENSION]
    inverse = np.linalg.solve(rows.T @ rows + _RIDGE * np.eye(rows.shape[1]), rows.T)
    axes = (inverse @ targets[classes]).astype(np.float32)
    # Fusion is fitted to leave-one-out predictions, which are as noisy as those for new images.
    leverages = np.einsum("ij,ji->i", rows, inverse)
    loo_predictions = rows @ axes - leverages[:, None] * targets[classes]
    # The targets are added as a prior: a confusion matrix from a few examples is mostly noise, and
    # would make fusion contradict the regression.
    prior_classes = np.repeat(np.arange(len(names)), _PRIOR_EXAMPLE_COUNT)
    cluster_count = min(len(names), _MAX_FUSION_CLUSTERS)
    fusion = ClusterFusion(n_neighbors=_FUSION_NEIGHBOUR_COUNT, n_clusters=cluster_count)
    examples = normalise_rows(np.vstack([loo_predictions, targets[prior_classes]]))
    return CategoryClassifier(names, axes, fusion.fit(examples, np.append(classes, prior_classes)))


def _draw_hyperplanes(descriptions: Sequence[ImageDescriptors]) -> dict[str, Floats]:
    """Return seeded random hyperplanes for hashing each part, and the regions, by angle.

    The regions' matrix has an extra row of offsets that centre the planes on the mean region.
    """
    rng = np.random.default_rng(0)

    def draw_normals(dimension: int, code_count: int) -> Floats:
        # Orthogonal planes give less correlated bits than independent ones.
        basis_count = -(-64 * code_count // dimension)
        bases = np.linalg.qr(rng.standard_normal((basis_count, dimension, dimension))).Q
        return np.hstack(list(bases))[:, : 64 * code_count].astype(np.float32)

    sample = descriptions[:_REGION_SAMPLE_SIZE]
    records = np.stack([read_description(image)["regions"] for image in sample])
    mean = _compute_region_features(records)[records["area"] > 0].mean(axis=0)
    region_planes = draw_normals(len(mean), 1)
    return {
        name: draw_normals(min(part.dimension, _HASHED_DIMENSION), part.code_count)
        for name, part in PARTS.items()
    } | {"regions": np.vstack([region_planes, -mean @ region_planes])}


def hash_vectors(vectors: Floats, planes: Floats) -> NDArray[np.uint64]:
    """Return 64-bit sign codes (..., codes) of ``vectors`` (..., n)."""
    return _pack_signs(vectors[..., : len(planes)] @ planes)


def hash_regions(records: NDArray[Any], planes: Floats) -> NDArray[np.uint64]:
    """Return a 64-bit code (images, regions) for each region record."""
    return _pack_signs(_compute_region_features(records) @ planes[:-1] + planes[-1])[..., 0]


def _compute_region_features(records: NDArray[Any]) -> Floats:
    """Concatenate region features with the relative weights that region matching gives them."""
    regions = Regions.from_records(records)
    features = regions.colour, regions.shape / 40**0.5, regions.texture / 80**0.5
    return np.concatenate(features, axis=-1)


def _pack_signs(projections: Floats) -> NDArray[np.uint64]:
    return np.packbits(projections > 0, axis=-1).view("<u8")
