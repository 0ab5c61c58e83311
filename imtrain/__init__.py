"""imtrain from Python: `train()` and `load()`. They import torch when they are first used, so `--help` is quick."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imtrain.system.errors import Stopped, UserError
from imtrain.system.garbage import collecting_rarely

if TYPE_CHECKING:
    from imtrain.classifier import Classifier

__all__ = ["Stopped", "UserError", "load", "train"]


def train(**options: Any) -> dict[str, Any]:
    """Run train.py with its flags as keywords, and return what result.json holds.

    For example: `imtrain.train(data_dir="my_images", epochs=5, mixup=True)`. Bad input raises UserError. Ctrl-C saves
    the run and raises KeyboardInterrupt; SIGTERM saves it and raises Stopped.
    """
    with collecting_rarely():
        from imtrain.system.scripts import import_scripts
        from imtrain.system.settings import restored_settings

        with restored_settings():
            scripts = import_scripts()
            opt = scripts["global_utils"].parse_keywords(options)
            return scripts["train"].run_all(opt, owns_process=False)


def load(checkpoint: str | os.PathLike[str], arch: str | None = None) -> "Classifier":
    """A checkpoint's model, ready to `predict` and `embed`. A model from a Python file needs `arch="file.py:Name"`."""
    with collecting_rarely():
        from imtrain.classifier import Classifier
        from imtrain.results.checkpoint import read_checkpoint
        from imtrain.results.run_folder import one_checkpoint

        return Classifier(read_checkpoint(one_checkpoint(Path(checkpoint))), arch)
