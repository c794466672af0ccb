"""Training options, and the classifier of each ``method``."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hexsym.classification.classifier import ClassScorer
from hexsym.classification.fitting import ScorerFitter
from hexsym.classification.paper import PaperScorer, fit_paper_scorer
from hexsym.classification.prototypes import PrototypeScorer, make_scorer_fitters
from hexsym.classification.rules import RULES
from hexsym.features.descriptor import PER_PIXEL, TILE_SIZES, Descriptor, choose_descriptor
from hexsym.features.extractor import Extractor
from hexsym.features.statistics import RESOLUTION, NoiseStatistics
from hexsym.features.whole_image import add_backbone
from hexsym.images.source import Source
from hexsym.learning.hdf5 import Tree
from hexsym.runtime.errors import BadInputError
from hexsym.runtime.memory import MIB, require_memory
from hexsym.runtime.paths import FilePath

DEFAULT_FALSE_POSITIVE_RATE = 0.03
ZERO_MEANINGS = "class", "unlabelled"
_BACKBONE_TRAINING_BYTES = 64 * MIB
"""Minimum memory beyond a process's base. Most of it is for saving the model."""


class Method(NamedTuple):
    """The classifier that belongs to a descriptor method.

    Attributes:
        make_fitters: Returns the candidate scorer fitters for a descriptor and a rule.
        load_scorer: Rebuilds the scorer from a model file.
        as_published: Whether it has no choice of rule or invariance, no augmentation, and no
            removal of label errors.
    """

    make_fitters: Callable[[Descriptor, str], Sequence[ScorerFitter]]
    load_scorer: Callable[[Tree], ClassScorer]
    as_published: bool


METHODS = {
    "default": Method(
        lambda descriptor, rule: make_scorer_fitters(rule, RESOLUTION, descriptor.spaces),
        PrototypeScorer.from_tree,
        as_published=False,
    ),
    "paper": Method(lambda *_: [fit_paper_scorer], PaperScorer.from_tree, as_published=True),
}


def load_scorer(method: str, tree: Tree) -> ClassScorer:
    """Rebuild the scorer of a model whose descriptor has this ``method``."""
    if method == PER_PIXEL:
        from hexsym.segmentation.format2_scorer import Format2PixelScorer
        from hexsym.segmentation.pixel_classifier import PixelScorer

        return (PixelScorer if "input_biases" in tree else Format2PixelScorer).from_tree(tree)
    return METHODS[method].load_scorer(tree)


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """Validated training options. :func:`hexsym.train` documents each field."""

    method: str = "default"
    rule: str = RULES[0]
    tile: int | None = None
    bands: Sequence[int] | None = None
    rotation_invariant: bool = False
    false_alarms: float = DEFAULT_FALSE_POSITIVE_RATE
    backbone: FilePath | None = None
    extractor: Extractor | None = None
    zero: str | None = None

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise BadInputError(f"expected the method {' or '.join(METHODS)}, got {self.method!r}")
        validate_rule_and_rate(self.rule, self.false_alarms)
        if self.zero not in (None, *ZERO_MEANINGS):
            raise BadInputError(f"expected zero in {ZERO_MEANINGS}, got {self.zero!r}")
        if not isinstance(self.extractor, Extractor | None):
            raise BadInputError(f"expected an Extractor instance, got {self.extractor!r:.60}")
        if self.extractor is not None and self.backbone is not None:
            raise BadInputError("extractor cannot be combined with backbone")
        if METHODS[self.method].as_published and (self._is_customised or self.rotation_invariant):
            raise BadInputError(
                "the paper's method accepts no rule, rotation invariance, backbone or extractor"
            )
        if self.tile is not None and self.tile not in TILE_SIZES:
            raise BadInputError(
                f"expected a tile of {TILE_SIZES[0]} to {TILE_SIZES[-1]} pixels, got {self.tile}"
            )
        # Convert NumPy scalars, as from a parameter search, to JSON-serialisable values.
        vars(self).update(
            tile=self.tile and int(self.tile),
            bands=None if self.bands is None else tuple(map(int, self.bands)),
            rotation_invariant=bool(self.rotation_invariant),
            false_alarms=float(self.false_alarms),
        )

    @property
    def per_pixel(self) -> bool:
        """Whether a scene trains a pixel classifier. Other methods and rules need tiles."""
        return (self.method, self.rule, self.extractor) == ("default", RULES[0], None)

    @property
    def _is_customised(self) -> bool:
        return self.rule != RULES[0] or self.backbone is not None or self.extractor is not None

    def descriptor_for(self, sample: Iterable[Source], is_scene: bool = False) -> Descriptor:
        """Return the descriptor for these options and a ``sample`` of the training images."""
        sample = list(sample)
        descriptor = choose_descriptor(
            sample,
            method=self.method,
            tile=self.tile,
            bands=self.bands,
            rotation_invariant=self.rotation_invariant,
            is_scene=is_scene,
        )
        if self.backbone is not None:
            require_memory(_BACKBONE_TRAINING_BYTES, "training with a backbone")
            return add_backbone(descriptor, self.backbone, [] if self.tile else sample)
        if METHODS[self.method].as_published:
            return replace(descriptor, added=(NoiseStatistics(),))
        return (
            descriptor if self.extractor is None else replace(descriptor, added=(self.extractor,))
        )


def validate_rule_and_rate(rule: str, false_positive_rate: float) -> None:
    """Raise BadInputError for an unknown rule or a rate outside (0, 1)."""
    if rule not in RULES:
        raise BadInputError(f"expected one of the rules {', '.join(RULES)}, got {rule!r}")
    if not 0 < false_positive_rate < 1:
        raise BadInputError(f"expected false_alarms between 0 and 1, got {false_positive_rate}")
