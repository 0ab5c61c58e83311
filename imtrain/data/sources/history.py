"""What weights remember about their data. An image is known by the digest of its content, and not by its name."""

import base64
import dataclasses
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from imtrain.data.sources.split import Split

ALWAYS_TRAINED = -1


@dataclasses.dataclass(frozen=True)
class Draw:
    """How a run has divided images that came without a validation split."""

    digests: np.ndarray
    parts: np.ndarray
    """Each image's fold, or 0 for the hold-out, or ALWAYS_TRAINED."""
    folds: int | None
    fraction: float
    experiment: str
    """The same for folds that belong together."""

    def parts_of(self, digests: np.ndarray, unknown: int) -> np.ndarray:
        if np.array_equal(self.digests[: len(digests)], digests):
            return self.parts[: len(digests)].copy()
        known, first = np.unique(self.digests, return_index=True)
        places = np.minimum(np.searchsorted(known, digests), len(known) - 1)
        return np.where(known[places] == digests, self.parts[first[places]], unknown).astype(np.int32)

    def extended_by(self, other: "Draw | None") -> "Draw":
        """With the images that only `other` has. So one that is removed and comes back is on its old side."""
        if other is None:
            return self
        is_new = ~np.isin(other.digests, self.digests)
        digests = np.concatenate([self.digests, other.digests[is_new]])
        return dataclasses.replace(self, digests=digests, parts=np.concatenate([self.parts, other.parts[is_new]]))


@dataclasses.dataclass(frozen=True)
class History:
    seen: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    """What the weights, their ancestors and their teachers were trained on. Sorted."""
    seen_by_name: tuple[str, ...] = ()
    """The names' fingerprint of each training split that was too large to be known by its content."""
    draw: Draw | None = None

    @classmethod
    def of_training_on(cls, train: Split, draw: Draw | None = None) -> "History":
        if train.contents is None:
            return cls(seen_by_name=(train.names_fingerprint(),))
        return cls(np.unique(train.digests), draw=draw)

    def joined(self, others: Iterable["History"]) -> "History":
        """With all that the others have seen."""
        seen, by_name = self.seen, set(self.seen_by_name)
        for other in others:
            seen = np.union1d(seen, other.seen) if len(other.seen) else seen
            by_name.update(other.seen_by_name)
        return History(seen, tuple(sorted(by_name)), self.draw)

    def has_seen(self, split: Split) -> np.ndarray:
        """A mask of the split's images."""
        if self.seen_by_name and split.names_fingerprint() in self.seen_by_name:
            return np.ones(len(split), bool)
        return np.zeros(len(split), bool) if split.contents is None else np.isin(split.digests, self.seen)

    def content(self) -> dict[str, Any]:
        """For a checkpoint, which may hold tensors but no arrays."""
        draw = None
        if self.draw:
            draw = vars(self.draw) | {
                "digests": torch.tensor(self.draw.digests),
                "parts": torch.tensor(self.draw.parts),
            }
        return {"seen": torch.tensor(self.seen), "seen_by_name": list(self.seen_by_name), "draw": draw}

    @classmethod
    def of(cls, content: dict[str, Any]) -> "History":
        draw = content["draw"]
        if draw:
            draw = Draw(**draw | {"digests": draw["digests"].numpy(), "parts": draw["parts"].numpy()})
        return cls(content["seen"].numpy(), tuple(content["seen_by_name"]), draw)

    def text(self) -> str:
        """What has been seen, for an export's metadata."""
        seen = base64.b64encode(self.seen.astype("<i8").tobytes()).decode()
        return json.dumps({"seen": seen, "seen_by_name": self.seen_by_name})

    @classmethod
    def of_text(cls, text: str) -> "History":
        content = json.loads(text)
        return cls(np.frombuffer(base64.b64decode(content["seen"]), "<i8"), tuple(content["seen_by_name"]))
