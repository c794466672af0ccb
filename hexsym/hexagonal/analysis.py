"""The retrieval paper's pipeline from an image to region features, with intermediate results."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hexsym.hexagonal.aggregate import aggregate_lattice
from hexsym.hexagonal.attention import find_edges, orientation_votes, scan_path, skeleton
from hexsym.hexagonal.colour import hls_cone, lab
from hexsym.hexagonal.gabor import PAPER_FREQUENCIES, GaborBank
from hexsym.hexagonal.gabor_bands import band_filters
from hexsym.hexagonal.lattice import Lattice, RowLattice, hexagonal_lattice
from hexsym.hexagonal.regions import RegionFeatures, region_features, segment
from hexsym.images.picture import Picture, read_picture
from hexsym.images.source import Source

_PREVIEW_SIZE = 384
_LONG_SIDE_CELL_COUNT = 128
"""Cells along the image's longer side: about the resolution of a 5-layer aggregate."""
_COLOUR_WEIGHTS = np.array([[0.5], [1], [1]], np.float32)
"""Lightness has half weight, because shadows vary it within one object."""


@dataclass(frozen=True)
class Analysis:
    """The result of each stage for one image. Lengths are in the pixels of ``picture``.

    Attributes:
        rgb: (3, cells), from 0 to 1.
        edges, skeleton: (cells,) masks.
        votes: (6, cells): the skeleton's votes for each orientation.
        fixations: The cells that the attention window visited, in order.
        labels: (cells,): each cell's region.
        energy: (cells, scales, orientations): the Gabor energy of the lightness.
        regions: Their colours are in the space of :func:`hls_cone`.
    """

    picture: Picture
    lattice: Lattice
    rgb: NDArray[np.float32]
    edges: NDArray[np.bool_]
    skeleton: NDArray[np.bool_]
    votes: NDArray[np.intp]
    fixations: NDArray[np.intp]
    labels: NDArray[np.intp]
    bank: GaborBank
    energy: NDArray[np.float32]
    regions: RegionFeatures

    def summary(self) -> list[dict[str, Any]]:
        """Return one JSON-compatible row per region, with its box in full-resolution pixels."""
        lattice, rows = self.lattice, []
        size = np.array([self.picture.width, self.picture.height])
        zoom = size / (lattice.width, lattice.height)
        for region, area in enumerate(self.regions.area.tolist()):
            members = self.labels == region
            centres = lattice.positions[members]
            top_left = np.floor((centres.min(axis=0) - lattice.spacing) * zoom).clip(0, size - 1)
            bottom_right = np.ceil((centres.max(axis=0) + lattice.spacing) * zoom).clip(1, size)
            rgb = np.rint(255 * self.rgb[:, members].mean(axis=1)).astype(np.uint8)
            angle = np.degrees(self.bank.angles[self.regions.dominant[region]])
            rows.append(
                {
                    "region": region + 1,
                    "area": area,
                    "box": [int(value) for value in (*top_left, *(bottom_right - top_left))],
                    "colour": f"#{rgb.tobytes().hex()}",
                    "orientation": float(angle) if self.regions.texture[region].any() else None,
                    "shape": self.regions.shape[region].ravel().tolist(),
                    "texture": self.regions.texture[region].ravel().tolist(),
                }
            )
        return rows


def analyse(source: Source, *, paper: bool = False, max_regions: int | None = None) -> Analysis:
    """Sample an image on hexagons, scan its skeleton, segment it and describe its regions.

    Args:
        paper: Sample on an aggregate of 7⁵ cells, cluster into 6 colours and keep every region
            that covers 1% of the image. The default uses a row lattice and merges finer regions
            of 12 colours, which agrees better with human segmentations.
        max_regions: The maximum number of regions. Unless ``paper``, the default is 10.

    >>> halves = np.zeros((60, 90), np.uint8)
    >>> halves[:, 60:] = 200
    >>> analyse(halves, max_regions=2).regions.area.round(1)
    array([0.7, 0.3], dtype=float32)
    """
    picture = read_picture(source, side=_PREVIEW_SIZE)
    height, width = picture.pixels.shape[:2]
    lattice: Lattice = (
        aggregate_lattice(height, width)
        if paper
        else hexagonal_lattice(height, width, max(height, width) / _LONG_SIDE_CELL_COUNT)
    )
    rgb = lattice.sample(picture.pixels.transpose(2, 0, 1) / np.float32(255))
    colours = hls_cone(rgb)
    edges = find_edges(colours, lattice)
    lines = skeleton(edges, lattice)
    fixations = scan_path(lines, lattice)
    if paper:
        labels = segment(colours, lattice, max_regions=max_regions, seeds=fixations)
    else:
        labels = segment(
            lab(np.rint(255 * rgb).astype(np.uint8)) * _COLOUR_WEIGHTS,
            lattice,
            clusters=12,
            min_area=0.003,
            max_regions=10 if max_regions is None else max_regions,
            seeds=fixations,
        )
    # The paper's frequencies are per cell; the bank's are per pixel.
    bank = GaborBank(tuple(cycles / lattice.spacing for cycles in PAPER_FREQUENCIES))
    energy = _compute_local_energy(colours[2], lattice, bank)
    votes, regions = orientation_votes(lines, lattice), region_features(labels, colours, energy)
    return Analysis(
        picture, lattice, rgb, edges, lines, votes, fixations, labels, bank, energy, regions
    )


def _compute_local_energy(
    samples: NDArray[Any], lattice: Lattice, bank: GaborBank
) -> NDArray[np.float32]:
    if isinstance(lattice, RowLattice):
        return band_filters(bank, lattice, margin=16).cell_energy(samples)
    return np.asarray(np.abs(bank.responses(samples, lattice))).transpose(2, 0, 1)
