"""What every kind of data comes down to: a way to read each of its splits."""

import dataclasses
from collections.abc import Callable

from imtrain.data.sources.split import Split

Reader = Callable[[], Split]


@dataclasses.dataclass
class Source:
    """Each split is read only when it is called, since evaluation needs no training split."""

    train: Reader | None
    val: Reader | None
    test: Reader | None = None
    """A labelled split beside the validation split."""
    train_classes: list[str] | None = None
    """Where they are known without reading that split: the names of its folders."""
    has_16_bit_scale: bool = False
    """Whether some images were reduced to 8 bits beforehand, with 65535 as white."""
    account: Callable[[list[Split]], list[str]] = lambda splits: []
    """From the splits that were read, to the summary's lines on all other images."""

    def read_all(self) -> dict[str, Split]:
        readers = {"train": self.train, "val": self.val, "test": self.test}
        return {name: read() for name, read in readers.items() if read}

    def notes(self, splits: list[Split]) -> list[str]:
        """For the summary. `splits` are whole, as they were read."""
        return [*dict.fromkeys(note for split in splits for note in split.notes), *self.account(splits)]
