"""What is trained: one module from images and targets to the loss and its named terms."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from imtrain.system.errors import UserError, some_of
from imtrain.system.sizes import Size
from imtrain.training.distillation import Distillation
from imtrain.training.terms import Outcome, Term, add_up


class Objective(nn.Module):
    """Any weight or buffer that is added here is trained, shared between the ranks, saved and resumed."""

    def __init__(
        self,
        model: nn.Module,
        label_loss: nn.Module,
        distillation: Distillation | None = None,
        frozen_norms: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.model = model
        self.label_loss = label_loss
        self.distillation = distillation
        self.frozen_norms = list(frozen_norms)

    def forward(self, images: Tensor, targets: Tensor, size: Size) -> Outcome:
        """A target is a class, or a row of probabilities. With a teacher, images may exceed `size`."""
        if self.distillation is None:
            logits, teachers_terms = self.model(images).float(), {}
        else:
            logits, teachers_terms = self.distillation(self.model, images, size)
        terms = {"label_loss": Term(self.label_loss(logits, targets)), **teachers_terms}
        return add_up(terms, logits)

    def train(self, mode: bool = True) -> "Objective":
        super().train(mode)
        for layer in self.frozen_norms:  # They keep their statistics.
            layer.eval()
        return self


class AroundTheModel:
    """The objective's state less the model's, which has a place of its own in the checkpoint."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self.objective.state_dict().items() if not name.startswith("model.")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, own = ({(name, value.shape) for name, value in each.items()} for each in (state, self.state_dict()))
        if differing := sorted({name for name, _ in saved ^ own}):
            raise UserError(
                f"a resume cannot change the loss's own weights ({some_of(differing, 2)}), such as those of a "
                "teacher's feature loss. Put them back, or use a new --save_dir."
            )
        self.objective.load_state_dict(state, strict=False)
