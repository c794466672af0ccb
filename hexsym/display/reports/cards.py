"""Cards, each one image of a report with its captions, and the sections that collect them."""

import itertools
import os
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from string.templatelib import Template

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hexsym.display.markup import encode_data_url, make_data_url
from hexsym.display.thumbnails import Thumbnail, create_thumbnail, get_stale_reason
from hexsym.images.box import Box
from hexsym.images.source import Source
from hexsym.runtime.disk_list import DiskList
from hexsym.runtime.errors import BadFileError, BadInputError

_THUMBNAIL_SIZE, _LARGE_THUMBNAIL_SIZE = 240, 560

type Polygon = Sequence[tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class Card:
    """One image of a report. It must be picklable.

    Attributes:
        source: The image, if it is not the file at ``path``.
        timestamp: If the image is a video file, the time in seconds of the frame to display.
        digest: SHA-256 of the content that the result refers to. A changed file is not displayed.
        title, details: Lines of text above the file name.
        badge: A short label on the thumbnail.
        style: CSS class of the badge and border: ``lead``, ``good``, ``warn`` or ``bad``.
        crop: The region to display.
        outlines: Polygons to draw, in full-resolution pixels of the displayed region.
        overlay: RGBA array (rows, columns, 4) stretched over the thumbnail, such as an anomaly map.
        belief_interval: Belief and plausibility, drawn as a bar.
        is_large: Whether the card has twice the default width.
        close_ups: Small crops below the thumbnail, each with a title.
    """

    path: str
    source: Source | None = None
    timestamp: float | None = None
    digest: str = ""
    title: str = ""
    details: Sequence[str] = ()
    badge: str = ""
    style: str = ""
    crop: Box | None = None
    outlines: Sequence[Polygon] = ()
    overlay: NDArray[np.uint8] | None = None
    belief_interval: tuple[float, float] | None = None
    is_large: bool = False
    close_ups: Sequence[Card] = ()


def boxes_to_polygons(*boxes: Box | None) -> list[Polygon]:
    """Return the clockwise corners of each box that is not None."""
    return [
        [(box.x, box.y), (box.right, box.y), (box.right, box.bottom), (box.x, box.bottom)]
        for box in boxes
        if box
    ]


def mark_stale(card: Card, reason: str) -> Card:
    """Return ``card`` with a warning badge, because its file has changed since indexing."""
    indexed_result = ", ".join(filter(None, [card.badge, card.title]))
    details = [f"when indexed: {indexed_result}", *card.details] if indexed_result else card.details
    return replace(card, badge=reason, title="", style="warn", details=details)


def read_thumbnails(cards: list[Card]) -> list[list[Thumbnail | str]]:
    """Return each card's thumbnail followed by its close-ups; an error message for each failure."""
    return [[_read_thumbnail(card), *map(_read_close_up, card.close_ups)] for card in cards]


def _read_close_up(card: Card) -> Thumbnail | str:
    return (card.digest and get_stale_reason(card.path, card.digest)) or _read_thumbnail(card)


def _read_thumbnail(card: Card) -> Thumbnail | str:
    source = card.path if card.source is None else card.source
    max_size = _LARGE_THUMBNAIL_SIZE if card.is_large else _THUMBNAIL_SIZE
    try:
        if card.timestamp is not None and isinstance(source, str):
            from hexsym.images.video import read_video_frame

            source = read_video_frame(source, card.timestamp)
        return create_thumbnail(source, max_size, card.crop)
    except (BadFileError, BadInputError) as error:
        return getattr(error, "cause", str(error))


def render_card(card: Card, thumbnails: Sequence[Thumbnail | str], caption: str) -> Template:
    """Render ``card`` as a list item of a contact sheet."""
    thumbnail = thumbnails[0]
    if isinstance(thumbnail, str):
        frame = t'<span class="gap">No thumbnail: {thumbnail}</span>'
    else:
        frame = t'<img src="{make_data_url(thumbnail.jpeg)}" alt="{os.path.basename(card.path)}">'
        if card.outlines or card.overlay is not None:
            frame += _render_overlay(card, thumbnail.width, thumbnail.height)
    if card.badge:
        frame += t'<span class="badge">{card.badge}</span>'
    body = [t"<strong>{card.title}</strong>"] if card.title else []
    if card.belief_interval:
        belief, plausibility = card.belief_interval
        label = f"belief {belief:.2f}, plausibility {plausibility:.2f}"
        style = f"--belief:{belief:.1%};--plausibility:{plausibility:.1%}"
        body.append(t'<span class="bar" role="img" aria-label="{label}" style="{style}"></span>')
    body += [t'<span class="detail">{line}</span>' for line in card.details]
    body.append(t'<span class="name" title="{card.path}">{caption}</span>')
    close_ups = [
        t'<span><img src="{make_data_url(crop.jpeg)}" alt="">{close_up.title}</span>'
        for close_up, crop in zip(card.close_ups, thumbnails[1:], strict=False)
        if isinstance(crop, Thumbnail)
    ]
    if close_ups:
        body.append(t'<span class="close-ups">{close_ups}</span>')
    css_classes = " ".join(filter(None, ["card", card.style, "large" * card.is_large]))
    return t'<li class="{css_classes}"><div class="frame">{frame}</div>{body}</li>'


def render_text_row(card: Card) -> Template:
    """Render ``card`` as a text-only list item with its full path."""
    summary = " · ".join(filter(None, [card.badge, card.title]))
    text = t"<strong>{summary}</strong> {' · '.join(card.details)}"
    return t'<li><span class="path">{card.path}</span><span>{text}</span></li>'


def _render_overlay(card: Card, width: int, height: int) -> Template:
    shapes = []
    if card.overlay is not None:
        url = encode_data_url(Image.fromarray(card.overlay), "png")
        geometry = t'width="{width}" height="{height}" preserveAspectRatio="none"'
        shapes.append(t'<image href="{url}" {geometry}></image>')
    for outline in card.outlines:
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in outline)
        for css_class in "halo", "line":
            shapes.append(t'<polygon points="{points}" class="{css_class}"></polygon>')
    return t'<svg viewBox="0 0 {width} {height}">{shapes}</svg>'


@dataclass(frozen=True)
class CardGroup:
    """Cards that are displayed together. Consecutive groups without a heading are merged."""

    cards: Sequence[Card]
    heading: str = ""
    description: str = ""


class Section:
    """Results under one heading, stably sorted by ascending ``rank``.

    Cards are spooled to disk, with a few bytes of memory per group, so results can be streamed in.
    """

    def __init__(self, heading: str, description: str, max_thumbnail_count: int) -> None:
        self.heading, self.description = heading, description
        self.card_count = 0
        self._max_thumbnail_count = max_thumbnail_count
        self._ranks, self._thumbnail_counts = array("d"), array("q")
        self._groups = DiskList[CardGroup]()

    def __len__(self) -> int:
        return len(self._ranks)

    def add(self, card: Card, *, rank: float = 0) -> None:
        """Add one card."""
        self.add_group("", [card], rank=rank)

    def add_group(
        self, heading: str, cards: Sequence[Card], description: str = "", *, rank: float = 0
    ) -> None:
        """Add cards that are never separated, such as a query and its results."""
        group = CardGroup(cards, heading, description)
        self.card_count += len(cards)
        self._ranks.append(rank)
        self._thumbnail_counts.append(len(cards))
        self._groups.append(group)

    def split(self, thumbnail_budget: int) -> tuple[list[CardGroup], Iterator[CardGroup]]:
        """Return the first groups that fit in ``thumbnail_budget``, and the others.

        If the first group alone exceeds the budget, it is divided.
        """
        thumbnail_budget = min(thumbnail_budget, self._max_thumbnail_count)
        order = np.argsort(self._ranks, kind="stable")
        if len(order) and 1 < thumbnail_budget < self._thumbnail_counts[order[0]]:
            others = (self._groups[int(index)] for index in order)
            first = next(others)
            head = replace(first, cards=first.cards[:thumbnail_budget])
            return [head], itertools.chain([CardGroup(first.cards[thumbnail_budget:])], others)
        fits = np.zeros(len(order), bool)
        for position, index in enumerate(order):
            if self._thumbnail_counts[index] <= thumbnail_budget:
                fits[position] = True
                thumbnail_budget -= self._thumbnail_counts[index]
        illustrated = [self._groups[int(index)] for index in order[fits]]
        return illustrated, (self._groups[int(index)] for index in order[~fits])
