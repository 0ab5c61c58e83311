"""Keep count, over all ranks, of the files that cannot be read."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from imtrain.cluster.interface import Cluster
from imtrain.system.errors import UserError
from imtrain.system.files import write_text

log = logging.getLogger("imtrain")


class Failure(NamedTuple):
    split: str
    reason: str


def too_many(unreadable: int, total: int) -> bool:
    return unreadable > 5 and unreadable > total / 100


class UnreadableFiles:
    """Names each file once, lists them all in `list_file`, and stops the run when a split has too many."""

    def __init__(self, split_sizes: dict[str, int], cluster: Cluster, list_file: Path | None = None) -> None:
        self.split_sizes, self.cluster, self.list_file = split_sizes, cluster, list_file
        self.known: dict[str, Failure] = {}
        """By path. All ranks have the same."""
        self.new: dict[str, Failure] = {}
        """What this rank has not yet told the others."""
        self.before_resume: dict[str, Failure] = {}

    def note(self, split: str, failures: dict[str, str]) -> None:
        self.new |= {path: Failure(split, reason) for path, reason in failures.items() if path not in self.known}

    def share(self) -> None:
        """All ranks call this together, so all of them stop together."""
        new = {path: failure for found in self.cluster.gather(self.new) for path, failure in found.items()}
        self.new = {}
        self.known |= new
        if self.cluster.is_main and new:
            for path in sorted(new.keys() - self.before_resume.keys()):
                log.warning("Cannot read %s: %s", path, new[path].reason)
            if self.list_file:
                listed = sorted((self.before_resume | self.known).items())
                write_text(self.list_file, "".join(f"{path}\t{failure.reason}\n" for path, failure in listed))
        for split, size in self.split_sizes.items():
            count = sum(failure.split == split for failure in self.known.values())
            if too_many(count, size):
                self.cluster.barrier()  # The list is on disk before any rank exits.
                where = f"in {self.list_file}" if self.list_file else "above"
                raise UserError(
                    f"{count} of the {size} {split} images cannot be read, which is over 1%. "
                    f"Mend or remove the files listed {where}."
                )

    def state_dict(self) -> dict[str, Any]:
        return {path: tuple(failure) for path, failure in (self.before_resume | self.known).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # They may have been mended since, so they count only when they fail again.
        self.before_resume = {path: Failure(*failure) for path, failure in state.items()}
