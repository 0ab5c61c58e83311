"""Image sizes, and integer division that rounds up."""

from typing import NamedTuple

# Whole-number arithmetic that Python has no name for.


def ceil_div(total: int, size: int) -> int:
    """How many parts of `size` it takes to hold `total`."""
    return (total + size - 1) // size


# The size of an image.


RESIZE_STAGES = 4  # Of --progressive_resize.
PlainSize = int | list[int]
"""As options and checkpoints hold a size: the side of a square, or height and width."""


class Size(NamedTuple):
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
        """One number is the short side of a size of this shape."""
        return Size(*(round(side * other / min(self)) for side in self)) if isinstance(other, int) else Size(*other)

    def __str__(self) -> str:
        return str(self.height) if self.height == self.width else f"{self.height}x{self.width}"
