"""The files that a run starts from, the options that it inherits from them, and the images that they have seen."""

import dataclasses
import logging
from functools import partial
from pathlib import Path
from typing import Any

from imtrain.config.options import DATA_DEFAULTS, Options
from imtrain.data.readers import builtin
from imtrain.data.readers.discover import find_source
from imtrain.data.readers.holdout import DataHistory
from imtrain.data.readers.index import with_contents
from imtrain.data.readers.load import MAX_HASHED_IMAGES
from imtrain.data.readers.split import SPLITS
from imtrain.distributed.comm import ProcessGroup
from imtrain.migrations import recover_history
from imtrain.models.libraries import has_pretrained_tag, is_from_hub, local_weights, pretrained_settings
from imtrain.models.weights import Weights
from imtrain.results.checkpoint import Checkpoint, ExportMetadata, WeightsFile, read_weights
from imtrain.results.folds import latest_other_fold
from imtrain.results.run_dir import RunDir
from imtrain.system.errors import UserError
from imtrain.tasks import MULTI_LABEL
from imtrain.training.distillation import teacher_errors, teacher_preprocessing

log = logging.getLogger("imtrain")

DEFAULT_ARCH = "resnet18"


@dataclasses.dataclass(frozen=True)
class InitialFiles:
    """The files that a run reads before it builds its model. A run from scratch has none."""

    weights: Weights | None = None
    checkpoint: Checkpoint | None = None
    """The rest of the file that `weights` came from, if it is a checkpoint of imtrain."""
    export: ExportMetadata | None = None
    """The same, if it is an export of imtrain."""
    is_resume: bool = False
    teacher: WeightsFile | None = None
    best: Checkpoint | None = None
    """A resumed run's best.pth, without its tensors."""
    other_fold: Checkpoint | None = None
    """In a cross-validation, the latest checkpoint of another fold, without its tensors."""

    @property
    def resumed(self) -> Checkpoint | None:
        return self.checkpoint if self.is_resume else None


def _weights_path(given: str | None, pretrained: bool, arch: str | None) -> Path | str | None:
    """A local hub folder is read here and not by timm, because an export of imtrain records its training images."""
    return given or (local_weights(arch) if pretrained else None)


def read_teacher(args: Options) -> WeightsFile | None:
    path = _weights_path(args.teacher_load_parameters_from, args.teacher_pretrained, args.teacher_arch)
    with teacher_errors():
        return read_weights(path) if path else None


def read_initial_files(args: Options, comm: ProcessGroup) -> InitialFiles:
    """Rank 0 reads the files in the run's folder for all ranks, because the others may not see its disk."""
    path = _weights_path(args.load_parameters_from, args.pretrained, args.arch)
    if args.evaluate_only:
        if path := args.resume or path:
            return InitialFiles(*comm.on_main(partial(read_weights, path)))
        if not args.pretrained:
            raise UserError("--evaluate_only needs weights. Pass --load_parameters_from or --pretrained.")
        return InitialFiles()
    run_dir, initial = args.to_dataclass(RunDir), InitialFiles()
    if file := comm.on_main(run_dir.file_to_resume):
        checkpoint = comm.on_main(lambda: run_dir.read_to_resume(file))
        best = comm.on_main(lambda: run_dir.best_so_far(checkpoint))
        initial = InitialFiles(checkpoint.weights_to_resume, checkpoint, is_resume=True, best=best)
    elif path:
        initial = InitialFiles(*read_weights(path))
    teacher = read_teacher(args)
    return dataclasses.replace(initial, teacher=teacher, other_fold=comm.on_main(lambda: latest_other_fold(args)))


def inherit_options(args: Options, initial: InitialFiles) -> Options:
    """Fill in the architecture, and the defaults that come with the weights or with a built-in data set."""
    checkpoint = initial.checkpoint
    arch = checkpoint.trusted_arch(args.arch) if checkpoint else args.arch or DEFAULT_ARCH
    if checkpoint and initial.is_resume and is_from_hub(checkpoint.options["arch"]):
        arch = args.arch or checkpoint.options["arch"]
    inherited = _model_defaults(args, initial, arch)
    if "input_image_size" in args.given and args.input_image_size != inherited.get("input_image_size"):
        inherited.pop("val_image_size", None)  # These two are not inherited if the input size changes.
        inherited.pop("crop", None)
    if args.crop == "auto" and (initial.is_resume or args.evaluate_only) and "crop" in inherited:
        args = args.replaced(crop=inherited["crop"])  # Even an explicit `auto` was already decided in training.
    if args.evaluate_only:
        if args.num_classes and args.num_classes != inherited.get("num_classes", args.num_classes):
            raise UserError(f"the weights are for {inherited['num_classes']} classes. Remove --num_classes.")
        if metadata := checkpoint or initial.export:
            inherited["multi_label"] = metadata.task is MULTI_LABEL
            if args.multi_label and not inherited["multi_label"]:
                raise UserError("the weights are from a single-label model. Remove --multi_label.")
        inherited |= _validation_options(args, checkpoint) if checkpoint else {"precision": "fp32"}
    else:
        inherited.pop("num_classes", None)  # The data decides this, and the head is reset if necessary.
        if not initial.is_resume:
            inherited.pop("pixel_range", None)  # The new images may use another range.
        if preprocessing := teacher_preprocessing(args, initial.teacher):
            inherited["teacher_input_image_size"] = preprocessing["input_image_size"]
    return args.with_defaults(inherited).replaced(arch=arch)


def _model_defaults(args: Options, initial: InitialFiles, arch: str) -> dict[str, Any]:
    if checkpoint := initial.checkpoint:
        values = dataclasses.asdict(checkpoint.preprocessing) | dataclasses.asdict(checkpoint.architecture)
        if is_from_hub(arch):  # The hub's config.json adds its own arguments again.
            values["model_kwargs"] = checkpoint.options["model_kwargs"]
        return values
    if initial.export:
        return dataclasses.asdict(initial.export.preprocessing) | {"num_classes": len(initial.export.classes)}
    if initial.weights and (args.pretrained or has_pretrained_tag(arch)):  # The file may have been fine-tuned since.
        return {name: value for name, value in pretrained_settings(arch).items() if name != "num_classes"}
    return pretrained_settings(arch) if args.pretrained else dict(builtin.PREPROCESSING.get(args.dataset, {}))


def _validation_options(args: Options, checkpoint: Checkpoint) -> dict[str, Any]:
    """The options with which an evaluation reproduces the validation of the checkpoint's run."""
    stored = checkpoint.options
    names = ["val_fraction", "num_cv_folds", "cv_id"]
    if args.data_dir in (None, stored["data_dir"]) and args.dataset in ("folder", stored["dataset"]):
        # A split that the user names replaces the run's, whether that was a folder or a table.
        pairs = [(f"{split}_dir", f"{split}_list") for split in SPLITS]
        replaced = [name for pair in pairs if set(pair) & set(args.given) for name in pair]
        names += [name for name in DATA_DEFAULTS if name not in replaced and name != "multi_label"]
    values = {name: stored[name] for name in names} | {"precision": checkpoint.precision}
    if "batch_size" not in args.given:
        values["batch_size_per_gpu"] = stored["micro_batch"]
    return values


def data_history(initial: InitialFiles, opt: Options) -> DataHistory:
    """Return the images that the initial weights and the teacher were trained on.

    It includes the fold assignment of a run that is resumed or evaluated, and that of the run's other folds.
    """
    history = (initial.export and initial.export.history) or DataHistory()
    if initial.checkpoint:
        history = _history_of(initial.checkpoint, opt, initial.is_resume)
    assignment = history.assignment if initial.is_resume or opt.evaluate_only else None
    if initial.other_fold:
        shared = _history_of(initial.other_fold, opt, True).assignment
        if shared is None or shared.folds != opt.num_cv_folds:
            raise UserError(f"{initial.other_fold.file} is not one of {opt.num_cv_folds} folds. Use a new --save_dir.")
        assignment = assignment.extended_by(shared) if assignment else shared

    others = []
    if initial.best and initial.best.history:  # It may be from a later epoch than the resumed checkpoint.
        others.append(initial.best.history)
    if initial.teacher and initial.teacher.checkpoint:
        others.append(_history_of(initial.teacher.checkpoint, opt, False))
    elif initial.teacher and initial.teacher.export and initial.teacher.export.history:
        others.append(initial.teacher.export.history)
    return dataclasses.replace(history.joined(others), assignment=assignment)


def _history_of(checkpoint: Checkpoint, opt: Options, is_same_run: bool) -> DataHistory:
    """If the checkpoint does not record its training images, look for them where it says, and in this run's data."""
    if checkpoint.history is not None:
        return checkpoint.history
    stored = Options(checkpoint.options)
    is_same_data = (stored.dataset, stored.data_dir) == (opt.dataset, opt.data_dir)
    candidates = [stored] if is_same_data or stored.dataset not in builtin.TORCHVISION_CLASSES else []  # No download.
    candidates += [opt] if checkpoint.names_hash or is_same_run else []
    for candidate in candidates:
        try:
            read_train = find_source(candidate).train
            pool = read_train() if read_train else None
        except UserError:
            continue
        if pool and checkpoint.names_hash is None:
            return DataHistory.from_training_split(with_contents(pool) if len(pool) <= MAX_HASHED_IMAGES else pool)
        if pool and pool.names_fingerprint() == checkpoint.names_hash:
            return recover_history(checkpoint.options, with_contents(pool), checkpoint.names_hash)
    if checkpoint.names_hash and (is_same_run or is_same_data):
        raise UserError(
            f"{checkpoint.file} identifies its hold-out only by the names of all the files, and those have changed. "
            "Restore the original files and resume once. Later checkpoints do not need them."
        )
    log.warning(
        "%s does not list its training images, and its data is gone, so the metrics may include them.", checkpoint.file
    )
    return DataHistory()
