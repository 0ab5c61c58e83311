"""The names under which an epoch is logged. They are log.csv's columns, and this makes and reads its text."""

import csv
import io
from collections.abc import Iterable, Sequence

from imtrain.system.files import csv_text

OWNERS = ("train", "val", "ema", "test")
FIRST_COLUMNS = (
    *("epoch", "lr", "train_loss", "train_top1", "val_loss", "val_top1", "val_top5", "train_time", "val_time"),
    *("images_per_s", "data_wait", "val_skipped", "skipped_updates"),
)
BOOKKEEPING = ("epoch", *FIRST_COLUMNS[FIRST_COLUMNS.index("train_time") :], "rank_wait")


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


def history_line(row: dict[str, float], columns: Sequence[str]) -> str:
    cells = [row.get(name) for name in columns]
    return csv_text([[float(f"{cell:.8g}") if isinstance(cell, float) else cell for cell in cells]])


def history_table(rows: Sequence[dict[str, float]]) -> str:
    has_tags = not any("train_top1" in row for row in rows)
    first = [name for name in FIRST_COLUMNS if not (has_tags and "_top" in name)]
    columns = list(dict.fromkeys([*first, *(name for row in rows for name in row)]))
    return csv_text([columns]) + "".join(history_line(row, columns) for row in rows) if rows else ""


def history_rows(table: str) -> list[dict[str, float]]:
    def number(cell: str) -> float:
        return int(cell) if cell.isdigit() else float(cell)

    return [{name: number(cell) for name, cell in row.items() if cell} for row in csv.DictReader(io.StringIO(table))]
