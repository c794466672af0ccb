"""Axis-aligned rectangles in integer pixel coordinates."""

from typing import NamedTuple

from hexsym.runtime.errors import BadInputError


class Box(NamedTuple):
    """A rectangle in full-resolution pixels of an upright image, with the origin at the top left.

    >>> Box(10, 20, 300, 200).clip(100, 100)
    Box(x=10, y=20, width=90, height=80)
    """

    x: int
    y: int
    width: int
    height: int

    @property
    def right(self) -> int:
        """The exclusive right edge, ``x + width``."""
        return self.x + self.width

    @property
    def bottom(self) -> int:
        """The exclusive bottom edge, ``y + height``."""
        return self.y + self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """The (row, column) slices that select the box from an array."""
        return slice(self.y, self.bottom), slice(self.x, self.right)

    def grown(self, margin: int) -> Box:
        """Return the box expanded by ``margin`` pixels on every side."""
        x, y, width, height = self
        return Box(x - margin, y - margin, width + 2 * margin, height + 2 * margin)

    def clip(self, width: int, height: int) -> Box:
        """Return the intersection with a ``width`` x ``height`` image.

        Raises:
            BadInputError: If the intersection is empty.
        """
        x, y = max(self.x, 0), max(self.y, 0)
        right, bottom = min(self.right, width), min(self.bottom, height)
        if right <= x or bottom <= y:
            coordinates = ",".join(map(str, self))
            raise BadInputError(f"box {coordinates} holds no pixel of the {width} x {height} image")
        return Box(x, y, right - x, bottom - y)
