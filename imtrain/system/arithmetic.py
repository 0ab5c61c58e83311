"""Whole-number arithmetic that Python has no name for."""


def divide_up(total: int, size: int) -> int:
    """How many parts of `size` it takes to hold `total`."""
    return (total + size - 1) // size
