"""Work out all that the user left open, from the weights, the data and the machine.

Training, evaluation and the loader test all start with `make_plan`.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

from imtrain.config.assignments import Assignment
from imtrain.config.batching import Batching, asked_batch, is_batch_open, is_elastic, plan_batching, with_batch_of
from imtrain.config.cropping import fitted_if_long, plan_preprocessing
from imtrain.config.options import Options
from imtrain.config.parser import options_yaml
from imtrain.config.past import check_same_images, past_of
from imtrain.config.recipes import (
    RECIPE_OPTIONS,
    check_optimizer,
    chosen_for_data,
    chosen_for_layers,
    chosen_for_rates,
    chosen_for_tags,
    fine_tunes,
    kept_from,
)
from imtrain.config.start import Start, inherit
from imtrain.data.formats import PixelRange
from imtrain.data.readers.load import (
    DataSplits,
    TrainedOn,
    evaluation_data,
    open_order,
    pixel_range_of,
    training_data,
)
from imtrain.data.transforms import Preprocessing
from imtrain.distributed.comm import ProcessGroup
from imtrain.models.build import Architecture, Built, check_arch
from imtrain.models.libraries import hub_classes
from imtrain.results.checkpoint import FORMAT_VERSION, Checkpoint, Description
from imtrain.results.resume import check_resume
from imtrain.results.run_dir import OPTIONS, RunDir
from imtrain.results.scores import headline, score_table
from imtrain.results.validation import MAX_PROBABILITIES, MAX_TAG_PROBABILITIES, keeps_probabilities
from imtrain.system.errors import UserError
from imtrain.system.files import write_text
from imtrain.system.hardware import worker_count
from imtrain.training.amp import Precision, choose_precision, without_emulation

log = logging.getLogger("imtrain")

MAX_AUTO_BATCH, MIN_AUTO_UPDATES = 1024, 8  # Beyond these, a batch that fits no longer trains well.


@dataclasses.dataclass(frozen=True)
class Plan:
    assignment: Assignment
    comm: ProcessGroup
    inherited: Options
    """The options as asked, with what the weights bring and the recipe has chosen."""
    data: DataSplits
    architecture: Architecture
    preprocessing: Preprocessing
    precision: Precision
    batching: Batching
    chosen: tuple[str, ...] = ()
    """The options whose values are the fine-tuning recipe's."""
    first_format: int = FORMAT_VERSION
    """That of the run's first checkpoint. A run that began with format 1 ends by the rules of that time."""

    @functools.cached_property
    def opt(self) -> Options:
        """Every flag with the value that this run has for it, so that `opt.lr` is never None or out of date."""
        records = (self.architecture, self.preprocessing, self.batching)
        values = {name: value for record in records for name, value in dataclasses.asdict(record).items()}
        flags = {name: value for name, value in values.items() if name in self.inherited}
        return self.inherited.replaced(**flags, precision=self.precision.name)

    @property
    def folder(self) -> RunDir:
        return self.assignment.folder

    @property
    def workers(self) -> int:
        return worker_count(self.comm.node.cores, self.opt.workers_per_gpu)

    def settled(self) -> dict[str, Any]:
        """`opt` and the facts that are no flags: for options.yaml, the checkpoint and a model file's `opt`."""
        return vars(self.opt) | {
            "top_dir": self.assignment.top_dir,
            "run_seed": self.assignment.seed,
            "backend": self.comm.backend,
            "ranks": self.comm.size,
            "images": self.data.sizes,
            "micro_batch": self.batching.micro_batch,
            "most_at_once": self.batching.most_at_once,
            "effective_batch": self.batching.effective_batch,
            "asked_batch": asked_batch(self.assignment.asked),
            "first_format": self.first_format,
        }

    def chosen_values(self) -> dict[str, Any]:
        return {name: getattr(self.opt, name) for name in RECIPE_OPTIONS if name in self.chosen}

    def write_options(self) -> None:
        file = self.folder / OPTIONS
        if self.folder.holds_config(self.opt.config_file):
            log.info("%s is this run's --config, so it is left as it is.", file)
        else:
            write_text(file, options_yaml(self.settled(), self.opt.given))

    def describe(self) -> Description:
        return Description(
            classes=self.data.classes,
            architecture=self.architecture.self_contained(),
            preprocessing=self.preprocessing,
            precision=self.precision.name,
            options=self.settled(),
            history=self.data.history,
        )


def make_plan(assignment: Assignment, start: Start, comm: ProcessGroup) -> Plan:
    opt = inherit(assignment.asked, start)
    opt = opt.replaced(recipe="finetune" if fine_tunes(opt, start.resumed) else "scratch")
    if not opt.dataloader_testing:
        check_arch(opt.arch)
    check_optimizer(opt, start.resumed)
    preprocessing = plan_preprocessing(opt)
    if "precision" not in opt.given:  # An evaluation inherits it from a run that may have had other hardware.
        opt = opt.replaced(precision=without_emulation(opt.precision, comm.device))
    apex_level = opt.apex_opt_level if opt.apex else None
    precision = Precision(choose_precision(opt.precision, opt.fp16, apex_level, comm.device), comm.device)
    data = _with_outputs(opt, _read_data(opt, start))
    opt = _with_scores_for(opt, data, start)
    _check_teachers_order(opt, data, start)
    pixel_range = _plan_pixel_range(opt, data, start)
    data = data.with_pixel_range(pixel_range)

    if not (opt.evaluate_only or start.resumes):
        preprocessing = fitted_if_long(preprocessing, opt, data.train)

    chosen = chosen_for_tags(opt, start.resumed)
    if opt.recipe == "finetune" and start.resumed:
        chosen = kept_from(start.resumed, opt)
    elif opt.recipe == "finetune":
        chosen = chosen_for_data(opt, data, preprocessing.crop, comm.size)
    opt = opt.replaced(**chosen)
    preprocessing = dataclasses.replace(
        preprocessing, input_image_crop=opt.input_image_crop, pixel_range=list(pixel_range) if pixel_range else None
    )
    architecture = dataclasses.replace(opt.to_dataclass(Architecture), num_classes=len(data.classes))
    fitting = None
    if start.resumed and is_elastic(assignment.asked, start.resumed.options):
        opt, fitting = with_batch_of(opt, start.resumed.options)
    batching = plan_batching(opt, len(data.val if opt.evaluate_only else data.train), comm.size, fitting)
    plan = Plan(assignment, comm, opt, data, architecture, preprocessing, precision, batching, tuple(chosen))
    if start.resumed:
        plan = dataclasses.replace(plan, first_format=start.resumed.options["first_format"])
        check_resume(start.resumed, plan.describe(), opt.given)
    return plan


def _read_data(opt: Options, start: Start) -> DataSplits:
    flags, checkpoint = opt, start.checkpoint
    past = past_of(start, flags, opt.evaluate_only)
    if opt.evaluate_only and checkpoint:
        run = TrainedOn(checkpoint.options["data_dir"], checkpoint.classes, checkpoint.options["cv_id"] or 0)
        return evaluation_data(flags, past, run)
    if opt.evaluate_only:
        classes = start.export.classes if start.export else None if opt.classes else hub_classes(opt.arch)
        return evaluation_data(flags, past, TrainedOn(None, classes, 0) if classes else None)
    data = training_data(flags, past)
    if start.other_fold and past.draw and not start.resumes:
        check_same_images(data, past.draw, start.other_fold.file)
    return data


def _with_scores_for(opt: Options, data: DataSplits, start: Start) -> Options:
    """A pack says by itself whether its images have several labels."""
    if data.multi_label and not opt.multi_label and opt.evaluate_only and (start.checkpoint or start.export):
        raise UserError("the weights give one class for each image, and the pack has several. Use other data.")
    opt = opt.replaced(multi_label=data.multi_label)
    scores = score_table(opt.multi_label)
    opt = opt.with_defaults({"best_metric": headline(scores)})
    if opt.best_metric not in scores:
        kind = "with" if opt.multi_label else "without"
        raise UserError(
            f"there is no --best_metric {opt.best_metric} {kind} --multi_label. Choose from {', '.join(scores)}."
        )
    if opt.best_metric == "auc" and not opt.multi_label and not keeps_probabilities(data.val):
        raise UserError(
            f"AUC is computed up to {MAX_PROBABILITIES:,} images times classes. Choose another --best_metric."
        )
    if opt.multi_label and not all(
        keeps_probabilities(split) for name, split in data.splits.items() if name != "train"
    ):
        raise UserError(f"mAP is computed up to {MAX_TAG_PROBABILITIES:,} images times classes. Score fewer images.")
    return opt


def _check_teachers_order(opt: Options, data: DataSplits, start: Start) -> None:
    is_bare = start.teacher and not (start.teacher.checkpoint or start.teacher.export)
    if is_bare and opt.teacher_logit_weight and data.has_open_order and opt.dataset != "imagenet" and not start.resumes:
        raise open_order(data.classes, "the teacher's")


def _plan_pixel_range(opt: Options, data: DataSplits, start: Start) -> PixelRange | None:
    if "pixel_range" in opt.given and all(split.has_only_8_bits() for split in data.splits.values()):
        raise UserError("--pixel_range has no effect, as no image is deeper than 8 bits. Drop the flag.")
    if opt.pixel_range:
        return PixelRange(*opt.pixel_range)
    goes_on = (
        start.checkpoint is not None and (start.resumes or opt.evaluate_only) and start.checkpoint.has_16_bit_scale
    )
    return pixel_range_of(list(data.splits.values()), goes_on or data.has_16_bit_scale)


def _with_outputs(opt: Options, data: DataSplits) -> DataSplits:
    """With a class for each of the model's outputs."""
    classes = data.classes
    outputs = opt.num_classes or len(classes)
    if outputs < len(classes):
        whose = "--num_classes is" if "num_classes" in opt.given else "the weights are for"
        raise UserError(
            f"the data has {len(classes)} classes, but {whose} {outputs}, so {classes[outputs]!r} "
            "would have no output. Drop --num_classes, or check --data_dir."
        )
    if outputs > len(classes) and opt.evaluate_only and "num_classes" not in opt.given:
        raise UserError(
            f"the weights are for {outputs} classes and the data has {len(classes)}. "
            "For ImageNet's WordNet folders, give --dataset imagenet; for other classes, fine-tune first."
        )
    return data.with_outputs(outputs)


def _with_chosen(plan: Plan, chosen: dict[str, Any]) -> Plan:
    batching = dataclasses.replace(plan.batching, lr=chosen.get("lr", plan.batching.lr))
    opt = plan.inherited.replaced(**chosen)
    return dataclasses.replace(plan, inherited=opt, batching=batching, chosen=(*plan.chosen, *chosen))


def fit_layers(plan: Plan, start: Start, built: Built) -> Plan:
    """The plan with the fine-tuning recipe's choice of what to freeze, which takes the model."""
    if plan.opt.recipe != "finetune" or start.resumes:
        return plan
    return _with_chosen(plan, chosen_for_layers(plan.opt, built, len(plan.data.train)))


def fit_rates(plan: Plan, start: Start, built: Built) -> Plan:
    """The plan with that recipe's rates, which follow the weights and the batch."""
    if plan.opt.recipe != "finetune" or start.resumes:
        return plan
    images = len(plan.data.train)
    batch = min(images, plan.batching.effective_batch)
    return _with_chosen(plan, chosen_for_rates(plan.opt, built, images, batch))


def fit_batch(
    plan: Plan, resumed: Checkpoint | None, measure: Callable[[ProcessGroup], int], round_batch: Callable[[int], int]
) -> Plan:
    """The plan under --auto_batch_size. `measure` tells how many images fit in memory, which takes the model."""
    opt, images, ranks = plan.inherited, len(plan.data.train), plan.comm.size
    # Free memory changes from day to day, and a resumed run must not.
    fitting = resumed.options["micro_batch"] if resumed else measure(plan.comm)
    if is_batch_open(opt) and resumed:
        opt = opt.replaced(batch_size=resumed.options["batch_size"])
    elif is_batch_open(opt):
        wanted = max(1, min(fitting, MAX_AUTO_BATCH, images // (MIN_AUTO_UPDATES * ranks)))
        opt = opt.replaced(batch_size_per_gpu=min(fitting, round_batch(wanted)))
    return dataclasses.replace(plan, batching=plan_batching(opt, images, ranks, fitting))
