"""The file that a run starts from, and the options that it inherits from its weights or its data set."""

import dataclasses
from typing import Any

from imtrain.cluster.interface import Cluster
from imtrain.data.sources import builtin
from imtrain.data.sources.history import History
from imtrain.models.libraries import published_settings
from imtrain.models.weights import Weights
from imtrain.options.parsed import Options
from imtrain.results.checkpoint import Checkpoint, WeightsFile, read_weights
from imtrain.results.folds import latest_other_fold
from imtrain.results.run_folder import RunFolder
from imtrain.system.errors import UserError

DEFAULT_ARCH = "resnet18"


@dataclasses.dataclass(frozen=True)
class Start:
    weights: Weights | None = None
    checkpoint: Checkpoint | None = None
    """The rest of the weights' file, if it is a checkpoint of imtrain."""
    history: History | None = None
    """What the weights have seen, if their file is an export of imtrain."""
    resumes: bool = False
    teacher: WeightsFile | None = None
    best: Checkpoint | None = None
    """The outline of a resumed run's best.pth."""
    other_fold: Checkpoint | None = None

    @property
    def resumed(self) -> Checkpoint | None:
        return self.checkpoint if self.resumes else None


def read_start(opt: Options, cluster: Cluster) -> Start:
    """Rank 0 reads a run's files for all, as the others may not see its disk."""
    if opt.evaluate_only:
        if file := opt.resume or opt.load_parameters_from:
            return Start(*cluster.on_main(lambda: read_weights(file)))
        if not opt.pretrained:
            raise UserError("--evaluate_only needs weights. Give --load_parameters_from or --pretrained.")
        return Start()
    folder, start = opt.record(RunFolder), Start()
    if file := cluster.on_main(folder.file_to_resume):
        checkpoint = cluster.on_main(lambda: folder.read_to_resume(file))
        best = cluster.on_main(lambda: folder.best_so_far(checkpoint))
        start = Start(checkpoint.weights_to_resume, checkpoint, resumes=True, best=best)
    elif opt.load_parameters_from:
        start = Start(*read_weights(opt.load_parameters_from))
    teacher = read_weights(opt.teacher_load_parameters_from) if opt.teacher_load_parameters_from else None
    other_fold = cluster.on_main(lambda: latest_other_fold(folder, vars(opt)))
    return dataclasses.replace(start, teacher=teacher, other_fold=other_fold)


def inherit(opt: Options, start: Start) -> Options:
    """With the architecture, and with what the weights or a built-in data set say where the user has said nothing."""
    checkpoint = start.checkpoint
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
        if not start.resumes:
            inherited.pop("pixel_range", None)  # Other files may be saved in another way.
    return opt.filled_from(inherited).replaced(arch=arch)


def _to_repeat_the_score(opt: Options, checkpoint: Checkpoint) -> dict[str, Any]:
    trained = checkpoint.options
    names = ["val_fraction", "num_cv_folds", "cv_id"]
    if opt.data_dir in (None, trained["data_dir"]) and opt.dataset in ("folder", trained["dataset"]):
        names += ["dataset", "data_dir", "train_list", "val_list", "group_column"]
    inherited = {name: trained.get(name) for name in names} | {"precision": checkpoint.precision}
    if "batch_size" not in opt.given:
        inherited["batch_size_per_gpu"] = trained["micro_batch"]
    return inherited
