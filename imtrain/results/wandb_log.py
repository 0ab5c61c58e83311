"""Log to Weights & Biases."""

from pathlib import Path
from typing import Any

from imtrain.system.errors import UserError, first_line


class WandbLog:
    """A tracker. A resumed run goes on in the same W&B run."""

    def __init__(self, project: str, folder: Path, run_id: str, options: dict[str, Any]) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UserError("--wandb needs the wandb extra. Run: python -m pip install wandb") from error
        try:
            settings = wandb.Settings(console="off")  # It would take over the standard streams.
            self.run = wandb.init(
                project=project, dir=folder, id=run_id, name=folder.name, resume="allow", settings=settings
            )
        except wandb.Error as error:
            remedy = "Run `wandb login`, or set WANDB_MODE=offline."
            raise UserError(f"cannot log to the W&B project {project}: {first_line(error)} {remedy}") from error
        self.run.config.update(options, allow_val_change=True)
        # W&B has one counter for all curves. These give each series an axis of its own.
        self.run.define_metric("update/*", step_metric="update")
        self.run.define_metric("epoch/*", step_metric="epoch")

    def log(self, step: Any, values: dict[str, float]) -> None:
        if step.series in ("update", "epoch"):  # A curve for each of a thousand classes would make its pages slow.
            self.run.log({step.series: step.number, **{f"{step.series}/{name}": x for name, x in values.items()}})

    def close(self) -> None:
        self.run.finish()
