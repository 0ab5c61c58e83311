"""The file that a run starts from, and the options that it inherits from its weights or its data set."""

import dataclasses
from typing import Any

from imtrain.cluster.interface import Cluster
from imtrain.data.sources import builtin
from imtrain.models.libraries import published_settings
from imtrain.models.weights import Weights
from imtrain.options.parsed import Options
from imtrain.results.checkpoint import Checkpoint, read_checkpoint, read_weights
from imtrain.results.run_folder import RunFolder
from imtrain.system.errors import UserError

DEFAULT_ARCH = "resnet18"


@dataclasses.dataclass(frozen=True)
class Start:
    weights: Weights | None = None
    checkpoint: Checkpoint | None = None
    """The rest of the weights' file, if imtrain wrote it."""
    resumes: bool = False

    @property
    def resumed(self) -> Checkpoint | None:
        return self.checkpoint if self.resumes else None


def read_start(opt: Options, cluster: Cluster) -> Start:
    """Rank 0 reads a run's checkpoint for all, as the others may not see its disk."""
    if opt.evaluate_only:
        if file := opt.resume or opt.load_parameters_from:
            return Start(*cluster.on_main(lambda: read_weights(file)))
        if not opt.pretrained:
            raise UserError("--evaluate_only needs weights. Give --load_parameters_from or --pretrained.")
    elif file := cluster.on_main(opt.record(RunFolder).file_to_resume):
        checkpoint = cluster.on_main(lambda: read_checkpoint(file))
        return Start(checkpoint.weights_to_resume, checkpoint, resumes=True)
    return Start(*read_weights(opt.load_parameters_from)) if opt.load_parameters_from else Start()


def inherit(opt: Options, checkpoint: Checkpoint | None) -> Options:
    """With the architecture, and with what the weights or a built-in data set say where the user has said nothing."""
    arch = checkpoint.trusted_arch(opt.arch) if checkpoint else opt.arch or DEFAULT_ARCH
    if checkpoint:
        inherited = dataclasses.asdict(checkpoint.preprocessing) | dataclasses.asdict(checkpoint.architecture)
    elif opt.pretrained:
        inherited = published_settings(arch)
    else:
        inherited = dict(builtin.PREPROCESSING.get(opt.dataset, {}))
    if "input_image_size" in opt.given and opt.input_image_size != inherited.get("input_image_size"):
        inherited.pop("val_image_size", None)  # These two went with the other size.
        inherited.pop("crop", None)
    if opt.evaluate_only:
        if opt.num_classes and opt.num_classes != inherited.get("num_classes", opt.num_classes):
            raise UserError(f"the weights are for {inherited['num_classes']} classes. Drop --num_classes.")
        inherited |= _to_repeat_the_score(opt, checkpoint) if checkpoint else {"precision": "fp32"}
    else:
        inherited.pop("num_classes", None)  # The data decides, and the head follows.
    return opt.filled_from(inherited).replaced(arch=arch)


def _to_repeat_the_score(opt: Options, checkpoint: Checkpoint) -> dict[str, Any]:
    trained = checkpoint.options
    names = ["val_fraction", "num_cv_folds", "cv_id"]
    if opt.data_dir in (None, trained["data_dir"]) and opt.dataset in ("folder", trained["dataset"]):
        names += ["dataset", "data_dir", "train_list", "val_list"]
    inherited = {name: trained[name] for name in names} | {"precision": checkpoint.precision}
    if "batch_size" not in opt.given:
        inherited["batch_size_per_gpu"] = trained["micro_batch"]
    return inherited
