"""The names under which an epoch is logged. They are log.csv's columns."""

from collections.abc import Iterable

OWNERS = ("train", "val", "ema")
BOOKKEEPING = ("epoch", "train_time", "val_time", "images_per_s", "data_wait", "val_skipped", "skipped_updates")


def split_column(name: str) -> tuple[str | None, str]:
    """Whose figure it is and what it measures: `val_top1` is (val, top1), and `lr` is (None, lr)."""
    owner, _, measure = name.partition("_")
    return (owner, measure) if owner in OWNERS and measure else (None, name)


def is_taken(name: str) -> bool:
    """Whether a run logs something of its own under this name."""
    owner, _ = split_column(name)
    return owner is not None or name in (*BOOKKEEPING, "lr", "loss", "top1", "count")


def added_names(names: Iterable[str]) -> list[str]:
    """The loss terms, and whatever else an edited script logs."""
    return [name for name in names if not is_taken(name)]
