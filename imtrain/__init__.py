"""The Python API: `train()` and `load()`. They import torch on first use, so that --help stays quick."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from imtrain.system.errors import Stopped, UserError
from imtrain.system.startup import reduced_gc

if TYPE_CHECKING:
    import torch

    from imtrain.classifier import Classifier

if sys.platform == "win32":  # Every command runs this before it imports a module that Windows lacks.
    sys.exit("error: imtrain does not run on Windows itself. Run it in WSL2, which `wsl --install` sets up.")

__all__ = ["Stopped", "UserError", "load", "train"]


def train(**options: Any) -> dict[str, Any]:
    """Run train.py with its flags as keywords, and return what result.json holds.

    For example: `imtrain.train(data_dir="my_images", epochs=5, mixup=True)`. Bad input raises UserError. Ctrl-C saves
    the run and raises KeyboardInterrupt; SIGTERM saves it and raises Stopped.
    """
    with reduced_gc():
        from imtrain.system.settings import preserve_settings, single_run_guard, torch_defaults
        from imtrain.system.startup import import_scripts

        with single_run_guard(), torch_defaults(), preserve_settings():
            scripts = import_scripts()
            opt = scripts["global_utils"].parse_keywords(options)
            return scripts["train"].run_all(opt, owns_process=False)


def load(
    checkpoint: str | os.PathLike[str], arch: str | None = None, device: "torch.device | str | int | None" = None
) -> "Classifier":
    """Load a checkpoint's model, to `predict` and `embed` with. A model from a file needs `arch="file.py:Name"`.

    `device` is a torch device. It defaults to the GPU with the most free memory, or to the CPU if there is no GPU.
    """
    with reduced_gc():
        from imtrain.classifier import Classifier, prediction_device
        from imtrain.results.checkpoint import read_checkpoint
        from imtrain.results.run_dir import find_one_checkpoint
        from imtrain.system.settings import torch_defaults

        with torch_defaults():
            return Classifier(read_checkpoint(find_one_checkpoint(Path(checkpoint))), arch, prediction_device(device))
