"""Loss terms, and their weighted sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from imtrain.results.columns import is_taken
from imtrain.system.errors import UserError


class Term(NamedTuple):
    value: Tensor
    """One number for each image, or one for the whole batch. It is logged as it is, without the weight."""
    weight: float = 1


class Outcome(NamedTuple):
    """Each tensor has a row for each image. Only the loss has gradients."""

    loss: Tensor
    logits: Tensor
    terms: dict[str, Tensor]
    """Empty if the loss has only one."""

    def means(self, labels: Tensor | None, counted: int) -> dict[str, Tensor]:
        """What is logged of a batch, over its first `counted` images."""
        top1 = {} if labels is None else {"top1": (self.logits.argmax(1) == labels) * 100.0}
        figures = {"loss": self.loss.detach(), **top1, **self.terms}
        return dict(zip(figures, torch.stack(list(figures.values()))[:, :counted].mean(1), strict=True))


def _per_image(name: str, value: Tensor, images: int) -> Tensor:
    if is_taken(name):
        raise UserError(f"the log has a figure of its own called {name!r}. Give the loss term another name.")
    if value.shape not in ((), (1,), (images,)):
        raise UserError(
            f"the loss term {name!r} has the shape {tuple(value.shape)}. "
            f"Reduce it to one number for each of the {images} images, or to one for the batch."
        )
    return value.float().expand(images)


def add_up(terms: dict[str, Term], logits: Tensor) -> Outcome:
    values = {name: _per_image(name, term.value, len(logits)) for name, term in terms.items()}
    first, *others = [values[name] if term.weight == 1 else term.weight * values[name] for name, term in terms.items()]
    logged = {name: value.detach() for name, value in values.items()} if others else {}
    return Outcome(sum(others, first), logits.detach(), logged)
