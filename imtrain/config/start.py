"""The file that a run starts from, and the options that it inherits from its weights or its data set."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Any

from imtrain.config.options import DATA_DEFAULTS, Options
from imtrain.data.readers import builtin
from imtrain.data.readers.split import SPLITS
from imtrain.distributed.comm import ProcessGroup
from imtrain.models.libraries import is_from_hub, local_weights, names_weights, published_settings
from imtrain.models.weights import Weights
from imtrain.results.checkpoint import Checkpoint, Export, WeightsFile, read_weights
from imtrain.results.folds import latest_other_fold
from imtrain.results.run_dir import RunDir
from imtrain.system.errors import UserError
from imtrain.training.teacher import about_teacher, teacher_preprocessing

DEFAULT_ARCH = "resnet18"


@dataclasses.dataclass(frozen=True)
class Start:
    weights: Weights | None = None
    checkpoint: Checkpoint | None = None
    """The rest of the weights' file, if it is a checkpoint of imtrain."""
    export: Export | None = None
    """The same, if it is an export of imtrain."""
    resumes: bool = False
    teacher: WeightsFile | None = None
    best: Checkpoint | None = None
    """The outline of a resumed run's best.pth."""
    other_fold: Checkpoint | None = None

    @property
    def resumed(self) -> Checkpoint | None:
        return self.checkpoint if self.resumes else None


def _weights_file(given: str | None, pretrained: bool, arch: str | None) -> Path | str | None:
    """A hub folder's file is read here and not by timm, since an export of imtrain says what it has seen."""
    return given or (local_weights(arch) if pretrained else None)


def read_teacher(opt: Options) -> WeightsFile | None:
    file = _weights_file(opt.teacher_load_parameters_from, opt.teacher_pretrained, opt.teacher_arch)
    with about_teacher():
        return read_weights(file) if file else None


def read_start(opt: Options, comm: ProcessGroup) -> Start:
    """Rank 0 reads a run's files for all, as the others may not see its disk."""
    weights = _weights_file(opt.load_parameters_from, opt.pretrained, opt.arch)
    if opt.evaluate_only:
        if scored := opt.resume or weights:
            return Start(*comm.on_main(partial(read_weights, scored)))
        if not opt.pretrained:
            raise UserError("--evaluate_only needs weights. Give --load_parameters_from or --pretrained.")
        return Start()
    folder, start = opt.to_dataclass(RunDir), Start()
    if file := comm.on_main(folder.file_to_resume):
        checkpoint = comm.on_main(lambda: folder.read_to_resume(file))
        best = comm.on_main(lambda: folder.best_so_far(checkpoint))
        start = Start(checkpoint.weights_to_resume, checkpoint, resumes=True, best=best)
    elif weights:
        start = Start(*read_weights(weights))
    teacher = read_teacher(opt)
    other_fold = comm.on_main(lambda: latest_other_fold(folder, vars(opt)))
    return dataclasses.replace(start, teacher=teacher, other_fold=other_fold)


def _settings(opt: Options, start: Start, arch: str) -> dict[str, Any]:
    if checkpoint := start.checkpoint:
        settings = dataclasses.asdict(checkpoint.preprocessing) | dataclasses.asdict(checkpoint.architecture)
        if is_from_hub(arch):  # Its config.json adds the others again.
            settings["model_kwargs"] = checkpoint.options["model_kwargs"]
        return settings
    if start.export:
        return dataclasses.asdict(start.export.preprocessing) | {"num_classes": len(start.export.classes)}
    if start.weights and (opt.pretrained or names_weights(arch)):  # The file may have been fine-tuned since.
        return {name: value for name, value in published_settings(arch).items() if name != "num_classes"}
    return published_settings(arch) if opt.pretrained else dict(builtin.PREPROCESSING.get(opt.dataset, {}))


def inherit(opt: Options, start: Start) -> Options:
    """With the architecture, and with what the weights or a built-in data set say where the user has said nothing."""
    checkpoint = start.checkpoint
    arch = checkpoint.trusted_arch(opt.arch) if checkpoint else opt.arch or DEFAULT_ARCH
    if checkpoint and start.resumes and is_from_hub(checkpoint.options["arch"]):
        arch = opt.arch or checkpoint.options["arch"]
    inherited = _settings(opt, start, arch)
    if "input_image_size" in opt.given and opt.input_image_size != inherited.get("input_image_size"):
        inherited.pop("val_image_size", None)  # These two went with the other size.
        inherited.pop("crop", None)
    if opt.crop == "auto" and (start.resumes or opt.evaluate_only) and "crop" in inherited:
        opt = opt.replaced(crop=inherited["crop"])  # Also where the user has written auto: the choice has been made.
    if opt.evaluate_only:
        if opt.num_classes and opt.num_classes != inherited.get("num_classes", opt.num_classes):
            raise UserError(f"the weights are for {inherited['num_classes']} classes. Drop --num_classes.")
        if described := checkpoint or start.export:
            if opt.multi_label and not described.multi_label:
                raise UserError("the weights were trained to give one class for each image. Drop --multi_label.")
            inherited["multi_label"] = described.multi_label
        inherited |= _to_repeat_the_score(opt, checkpoint) if checkpoint else {"precision": "fp32"}
    else:
        inherited.pop("num_classes", None)  # The data decides, and the head follows.
        if not start.resumes:
            inherited.pop("pixel_range", None)  # Other files may be saved in another way.
        if own := teacher_preprocessing(opt.teacher_arch, opt.teacher_pretrained, start.teacher):
            inherited["teacher_input_image_size"] = own["input_image_size"]
    return opt.with_defaults(inherited).replaced(arch=arch)


def _overruled(opt: Options) -> list[str]:
    """A split that the user names takes the place of the run's, be that a list or a folder."""
    pairs = [(f"{split}_dir", f"{split}_list") for split in SPLITS]
    return [name for pair in pairs if set(pair) & set(opt.given) for name in pair]


def _to_repeat_the_score(opt: Options, checkpoint: Checkpoint) -> dict[str, Any]:
    trained = checkpoint.options
    names = ["val_fraction", "num_cv_folds", "cv_id"]
    if opt.data_dir in (None, trained["data_dir"]) and opt.dataset in ("folder", trained["dataset"]):
        names += [name for name in DATA_DEFAULTS if name not in _overruled(opt) and name != "multi_label"]
    inherited = {name: trained[name] for name in names if name in trained} | {"precision": checkpoint.precision}
    if "batch_size" not in opt.given:
        inherited["batch_size_per_gpu"] = trained["micro_batch"]
    return inherited
