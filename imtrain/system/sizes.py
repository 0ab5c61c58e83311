"""Image sizes, and rounding for sizes of images and batches."""

from typing import NamedTuple

RESIZE_STAGES = 4  # The number of sizes that --progressive_resize trains at.
PlainSize = int | list[int]
"""A size as options and checkpoints store it: the side of a square, or [height, width]."""


class Size(NamedTuple):
    """The size of an image in pixels."""

    height: int
    width: int

    @classmethod
    def of(cls, plain: PlainSize) -> "Size":
        return cls(plain, plain) if isinstance(plain, int) else cls(*plain)

    @property
    def plain(self) -> PlainSize:
        return self.height if self.height == self.width else list(self)

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def aspect(self) -> float:
        return self.width / self.height

    def scaled_to(self, other: PlainSize) -> "Size":
        """Return `other` as a Size. A single number sets the shorter side and keeps this aspect ratio."""
        return Size(*(round(side * other / min(self)) for side in self)) if isinstance(other, int) else Size(*other)

    def __str__(self) -> str:
        return str(self.height) if self.height == self.width else f"{self.height}x{self.width}"


def ceil_div(total: int, size: int) -> int:
    """Divide `total` by `size`, rounding up."""
    return (total + size - 1) // size


def smart_round(x: float, base: int | None = None) -> int:
    """Round to a positive multiple of `base`, which defaults to 8, to 16 above 128, and to 32 above 256."""
    if base is None:
        base = 32 if x > 256 else 16 if x > 128 else 8
    return max(base, round(x / base) * base)
