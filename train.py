"""Train or evaluate an image classifier.

From top to bottom: the training step, validation, the loop over epochs, setting up a run, and main.
docs/extending.md shows the usual changes, such as a new loss term, or a second pass as in SAM.
"""

import sys

from global_utils import parse_cmd_options
from imtrain.system.startup import reduce_gc

if __name__ == "__main__":
    parse_cmd_options(sys.argv[1:])  # Answer --help and reject bad flags before the slow import of torch.
    reduce_gc()  # Garbage collection would make the imports a third slower.

import dataclasses
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import global_utils
import utils
from imtrain.config import recipes
from imtrain.config.initial import InitialFiles, read_initial_files, read_teacher
from imtrain.config.options import Options
from imtrain.config.resolve import checkpoint_metadata, resolve_auto_batch_size, resolve_options, write_options
from imtrain.config.runs import check_nothing_is_overwritten, list_runs, trains_all_folds
from imtrain.data.loader import Batch, DataLoader
from imtrain.data.mixup import Mixup
from imtrain.data.readers.load import DataSplits
from imtrain.distributed.backends import init_distributed
from imtrain.distributed.comm import DistributedModel, ProcessGroup
from imtrain.distributed.signals import ControlFlags, StopSignal, UpdateFlagSync
from imtrain.distributed.sync_bn import synced_batch_norm
from imtrain.models.build import build_model
from imtrain.models.inspect import freeze, lr_scales, zero_head
from imtrain.results import folds, messages, report, resume
from imtrain.results.evaluation import Evaluation, OutputCollector, Results
from imtrain.results.run_dir import (
    BATCH_PREVIEW,
    BEST,
    DONE,
    LATEST,
    LOG,
    LOG_CSV,
    TENSORBOARD,
    UNREADABLE,
    RunDir,
    new_run_dir,
)
from imtrain.system import settings
from imtrain.system.devices import explain_out_of_memory
from imtrain.system.errors import DataError, Stopped, UserError, run_command
from imtrain.system.files import strict_json
from imtrain.system.sizes import Size, ceil_div
from imtrain.tasks import Task, get_task
from imtrain.training.amp import GradScaler, Precision, ema_precision, native_precision
from imtrain.training.checkpointer import Checkpointer, ExtraState, OptimizerState, Stateful
from imtrain.training.compile import maybe_compile
from imtrain.training.distillation import ProjectedFeatures, Teacher, distillation_losses, resize
from imtrain.training.dry_run import DryRun, wrap_for_ddp
from imtrain.training.optimizers import clip_gradients, get_optimizer, set_learning_rate
from imtrain.training.state import EMA, BatchNormBuffers, EpochTimer, Progress

log = logging.getLogger("imtrain")


@dataclasses.dataclass(frozen=True)
class Run:
    """What both training and evaluation need."""

    opt: Options  # The command-line options, with every default resolved.
    data: DataSplits  # The training, validation and test images.
    task: Task  # Single-label or multi-label. It defines the loss and the metrics.
    loader: DataLoader
    precision: Precision  # Provides autocast, and casts models to fp16 for --apex_opt_level O2 and O3.
    comm: ProcessGroup  # The ranks that train together. All of them must call its methods, even `on_main`.
    run_dir: RunDir  # The folder for checkpoints and logs.


@dataclasses.dataclass(frozen=True)
class Training:
    """What only training needs."""

    model: nn.Module  # The plain model, which is evaluated and saved.
    ddp_model: DistributedModel  # A TrainedModules around it, wrapped for DDP or Horovod if there are several ranks.
    teacher: Teacher | None
    mixup: Mixup
    criterion: nn.Module
    optimizer: torch.optim.Optimizer  # With O2, it holds fp32 master copies, and not the model's own parameters.
    scaler: GradScaler  # Like torch's, but it skips updates with non-finite gradients in every precision.
    lr_scheduler: global_utils.LearningRateScheduler
    ema: EMA | None
    bn_buffers: BatchNormBuffers  # The running statistics, which are rolled back if an update is skipped.
    progress: Progress  # The epoch, the position in it, and the best validation metrics so far.
    timer: EpochTimer
    flag_sync: UpdateFlagSync  # Makes all ranks stop or save at the same update.
    train_metric: utils.Metric
    progress_meter: utils.ProgressMeter
    csv_logger: utils.Logger
    trackers: list[utils.Tracker]  # The console, log.csv, TensorBoard and W&B. Only rank 0 has any.
    checkpointer: Checkpointer


class TrainedModules(nn.Module):
    """The model and any layers that are trained with it. A layer added here is optimized, synchronised and saved."""

    def __init__(self, model: nn.Module, distillation: ProjectedFeatures | None, frozen_norms: list[nn.Module]) -> None:
        super().__init__()
        self.model = model
        self.distillation = distillation
        self.frozen_norms = frozen_norms

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the logits, and the feature maps that distillation compares with the teacher's, if there are any."""
        logits, features = self.distillation(images) if self.distillation else (self.model(images), [])
        return logits.float(), features

    def train(self, mode: bool = True) -> "TrainedModules":
        super().train(mode)
        for layer in self.frozen_norms:  # Norm layers in stages that --freeze covers keep their statistics.
            layer.eval()
        return self


def train_one_epoch(run: Run, training: Training) -> None:
    """Train to the end of the epoch. A resumed epoch starts after the `progress.position` images that it has done.

    - An update is one optimizer step. With gradient accumulation, it takes several iterations of the loop.
    - A short batch is padded to full size with other images. Their `batch.weights` are 0, so weight any new loss too.
    - The loader seeds `batch.rng` and torch's generators for each batch, which is what makes a resume exact.
    - Avoid `.item()` and branching on a tensor's value. Only logging and saving should wait for the GPU.
    """
    opt, precision, progress = run.opt, run.precision, training.progress
    ddp_model, teacher, mixup, criterion = training.ddp_model, training.teacher, training.mixup, training.criterion
    optimizer, scaler, lr_scheduler, ema = training.optimizer, training.scaler, training.lr_scheduler, training.ema
    loss_weights = {"logit_loss": opt.teacher_logit_weight, "feature_loss": opt.teacher_feature_weight}  # Others get 1.
    image_size = global_utils.training_size(opt, progress.epoch)  # It grows with --progressive_resize.
    loaded_size = global_utils.loaded_size(opt, image_size)  # It is larger if the teacher needs larger images.
    train_loader = run.loader.train_batches(progress.epoch, progress.position, loaded_size)
    begin_epoch(training)
    ddp_model.train()

    for batch in train_loader:
        images, targets = mixup(batch.images, batch.targets, batch.rng)
        images = images.to(precision.input_dtype)

        with sync_gradients(run, training, batch.ends_update):
            with precision.autocast():
                if teacher:  # It runs first, so that its activations are freed before the student needs the memory.
                    teacher_output = teacher(images, image_size)
                    images = resize(images, image_size)
                logits, features = ddp_model(images)
                losses = {"label_loss": criterion(logits, targets)}  # Each term has one value per image.
                if teacher:
                    losses |= distillation_losses(logits, features, teacher_output, run.task, opt)
                image_losses = utils.sum_loss_terms(losses, loss_weights, len(images))
            loss = (image_losses * batch.weights).sum()  # Over all batches and ranks, this gives the update's mean.
            scaler.scale(loss).backward()  # This is loss.backward(), with loss scaling in fp16.

        metrics = {"loss": image_losses, **run.task.train_metrics(logits, targets)}
        if len(losses) > 1:  # A single term would only repeat the total.
            metrics |= losses
        training.train_metric.update_per_image(metrics, batch.unpadded_size)

        if batch.ends_update:
            grad_norm = scaler.unscale_(optimizer)  # Call this exactly once per update.
            if opt.grad_clip:
                clip_gradients(optimizer, opt.grad_clip, opt.grad_clip_mode, grad_norm)
            progress.lr = lr_scheduler.get_lr()
            # An epoch's last update may have only a few images, which should not move the model as far as a full one.
            size_factor = batch.update_samples / min(opt.effective_batch, len(run.data.train))
            set_learning_rate(optimizer, progress.lr * size_factor)
            scaler.step(optimizer)  # This is optimizer.step(), unless the loss or a gradient is not finite.
            scaler.update()
            optimizer.zero_grad()
            lr_scheduler.update_lr(batch.update_samples)  # Advance the schedule by the images of all ranks.
            if ema:
                ema.update()
            log_save_or_stop(run, training, batch)


def set_rollback_point(training: Training) -> None:
    """Remember the state that forward passes change, in case the next update is skipped or its images fail to load."""
    training.bn_buffers.commit()
    training.train_metric.commit()


def begin_epoch(training: Training) -> None:
    training.timer.start()
    training.progress_meter.begin_epoch()
    set_rollback_point(training)


@contextmanager
def sync_gradients(run: Run, training: Training, ends_update: bool) -> Iterator[None]:
    """Wrap one forward and backward pass. The last batch of an update averages the gradients over the ranks.

    With that batch, the ranks also exchange their requests to stop or save, and report loading errors. A rank that
    failed to load its images has been running on blank ones, so all ranks raise its error before the optimizer step.
    """
    if ends_update:
        training.flag_sync.start()
    with training.ddp_model.sync_gradients(ends_update), synced_batch_norm(run.comm, run.opt.sync_bn):
        yield
    if ends_update and (flags := training.flag_sync.wait()).loader_errors:
        try:
            run.loader.sync_errors(flags.stop)
        except (DataError, Stopped):  # Undo this update's batches, because the run is about to be saved.
            training.bn_buffers.rollback()
            training.train_metric.rollback()
            raise


def log_save_or_stop(run: Run, training: Training, batch: Batch) -> None:
    """Count the update, and then log, save or stop if that is due. All ranks make the same decisions here."""
    opt, progress, checkpointer, flags = run.opt, training.progress, training.checkpointer, training.flag_sync.flags
    progress.position += batch.update_samples
    progress.updates += 1
    training.timer.tick()
    set_rollback_point(training)
    checkpointer.writer.raise_if_failed()

    ends_epoch = progress.position == len(run.data.train)
    if ends_epoch:
        for buffers in checkpointer.bn_buffers:  # All ranks then validate the same model that is saved.
            buffers.average(run.comm)
    should_log = progress.updates % opt.print_freq == 0
    if should_log or ends_epoch or flags.refresh_progress_bar or flags.save or flags.stop:
        training.scaler.check_divergence(updates_per_epoch=ceil_div(len(run.data.train), opt.effective_batch))
    if should_log or flags.refresh_progress_bar:
        means = training.train_metric.read()
        training.progress_meter.refresh(means)
    if should_log:
        log_values(training, utils.Step("update", progress.updates), means | {"lr": progress.lr})
    if flags.stop:
        raise Stopped  # `train` catches this and saves latest.pth.
    if flags.save:
        checkpointer.save([LATEST])


def validate(
    run: Run, model: nn.Module, precision: Precision, ema: EMA | None = None, split: str = "val"
) -> Evaluation:
    """Evaluate the model, and its EMA if there is one, on every image of a split."""
    model.eval()
    images, device = run.data.splits[split], run.comm.device
    outputs = OutputCollector(images, run.task, device)
    if ema:
        ema_outputs = OutputCollector(images, run.task, device)
        precision_for_ema = Precision(ema_precision(precision.name), device)

    for batch in run.loader.eval_batches(split):
        outputs.add(precision.infer(model, batch.images), batch.targets, batch.indices)
        if ema:
            ema_outputs.add(precision_for_ema.infer(ema.module, batch.images), batch.targets, batch.indices)

    evaluation = outputs.gather(run.comm)
    if evaluation is None:
        raise DataError(f"no image in {images.root} can be read. {run.run_dir / UNREADABLE} says why.")
    return dataclasses.replace(evaluation, ema=ema_outputs.gather(run.comm) if ema else None)


def validate_best(run: Run, training: Training, split: str = "val") -> Evaluation | None:
    """Load best.pth, if there is one, and evaluate it."""
    best = training.checkpointer.read_best()
    if best is None:
        return None
    precision, device = run.precision, run.comm.device
    if best.precision != precision.name:  # It holds the EMA, or was saved before a resume, perhaps on other hardware.
        precision = Precision(native_precision(best.precision, device), device)
    model = best.build_model_on(device, run.opt.arch, Size.of(run.opt.val_image_size))
    precision.convert(model)
    return validate(run, model, precision, split=split)


def train_epochs(run: Run, training: Training) -> Results:
    opt, progress, checkpointer = run.opt, training.progress, training.checkpointer
    last = best = None  # The evaluations of the latest epoch and of best.pth.
    while progress.epoch < opt.epochs:
        if opt.early_stop and progress.epochs_without_gain >= opt.early_stop:
            log.info(
                "Stopping early: %s has not improved for %d epochs.", opt.best_metric, progress.epochs_without_gain
            )
            break
        train_one_epoch(run, training)

        val_started, files_to_save, last = time.perf_counter(), [], None
        if (opt.epochs - 1 - progress.epoch) % opt.val_freq == 0:
            last = validate(run, training.model, run.precision, training.ema)
            if last.non_finite and run.comm.is_main:
                log.warning(
                    "This epoch's model is not saved as %s, because its %s", BEST, messages.divergence_message(last)
                )
            fingerprint = last.fingerprint()  # A hash of the validation images and their labels.
            if progress.best_scores and progress.best_scored_on != fingerprint:
                # The validation images have changed since best.pth was evaluated, so its metrics are out of date.
                best = validate_best(run, training)
                progress.best_scores = best.metrics if best else {}
                log.info("%s, on the validation images as they are now: %s", BEST, best or "the file is gone")
            candidate = last.model_or_ema(opt.best_metric)
            if progress.update_best(candidate.metrics, fingerprint, opt.best_metric):
                best, files_to_save = candidate, [BEST]
        log_epoch(run, training, last, time.perf_counter() - val_started)
        training.train_metric.reset()
        progress.next_epoch()

        if progress.epoch % opt.save_freq == 0:
            files_to_save.append(opt.checkpoint_format.format(epoch=progress.epoch))
        # Short epochs without validation are saved at most once a minute, by rank 0's clock.
        if last or files_to_save or run.comm.broadcast(checkpointer.minutes_since_save() > 1):
            # latest.pth comes last, so that a run that is killed between two files repeats the end of the epoch.
            checkpointer.save([*files_to_save, LATEST], ema_is_best=last is not None and best is last.ema)

    # After a resume, `last` and `best` may not have been computed by this process.
    last = last or validate(run, training.model, run.precision, training.ema)
    best = best or validate_best(run, training)
    if (best or last).non_finite:
        raise UserError(f"no epoch produced a usable model. The last one's {messages.divergence_message(last)}")
    test = validate_best(run, training, "test") if run.data.test else None
    if test:
        log.info("%s on the test split: %s", BEST, test)
    return Results(last, best, progress.best_epoch, test, training.csv_logger.rows)


def log_values(training: Training, step: utils.Step, values: dict[str, float]) -> None:
    for tracker in training.trackers:
        tracker.log(step, values)


def log_epoch(run: Run, training: Training, evaluation: Evaluation | None, val_seconds: float) -> None:
    """Log one row of log.csv. A value that is added here also reaches the console, TensorBoard and the report."""
    progress, means = training.progress, training.train_metric.read()
    values = {
        "lr": progress.lr,
        **{f"train_{name}": means.pop(name) for name in ("loss", "top1") if name in means},
        "train_time": progress.seconds,
        "images_per_s": progress.position / progress.seconds,
        "data_wait": progress.data_wait,
    }
    if run.comm.size > 1:
        hosts, times = zip(*run.comm.gather((run.comm.node.name, training.timer.times)), strict=True)
        total_seconds = sum(t.total for t in times)  # This is 0 if the run was resumed after the epoch's last update.
        values["rank_wait"] = sum(t.waiting_for_ranks for t in times) / total_seconds if total_seconds else 0.0
    values |= {"skipped_updates": int(training.scaler.skipped_updates), **means}
    if evaluation:
        values |= evaluation.ema.prefixed("ema") if evaluation.ema else {}
        values |= evaluation.prefixed("val") | {"val_time": val_seconds, "val_skipped": evaluation.skipped}

    previous_row = training.csv_logger.last_row
    log_values(training, utils.Step("epoch", progress.epoch), values)
    if evaluation:
        # The main metric of each class, for TensorBoard.
        log_values(training, utils.Step(run.task.class_series, progress.epoch), evaluation.by_class())
    if run.comm.is_main:
        messages.log_epoch_problems(values, previous_row, expects_skipped_updates=training.scaler.is_dynamic)
        if run.comm.size > 1:
            busy_seconds = [t.total - t.waiting_for_ranks for t in times]
            messages.log_slow_rank(list(hosts), busy_seconds, [t.waiting_for_data for t in times])


# Setting up a run. `args` is the options as parsed, and `opt` has every default resolved. `initial` is the files that
# the run starts from: pretrained weights, a checkpoint to resume, a teacher. `stack` closes whatever a run opens.


def training_sizes(opt: Options) -> list[Size]:
    """The smallest and the largest image size of training."""
    return [global_utils.training_size(opt, 0), Size.of(opt.input_image_size)]


def create_model(opt: Options, initial: InitialFiles, comm: ProcessGroup) -> tuple[nn.Module, bool]:
    """Return the model on its device, and whether its head is newly initialised and not from the initial weights."""
    settings.seed_everything(opt.run_seed, comm.device)
    sizes = [*training_sizes(opt), Size.of(opt.val_image_size)]
    return build_model(opt, initial.weights, sizes, comm)


def create_run(opt: Options, data: DataSplits, comm: ProcessGroup, stop: StopSignal, stack: ExitStack) -> Run:
    """Start the loader's workers. The options must be final."""
    messages.log_setup(opt, data, comm)
    run_dir, loaded_size = opt.to_dataclass(RunDir), global_utils.largest_loaded_size(opt)
    loader = stack.enter_context(closing(DataLoader(opt, data.splits, loaded_size, comm, stop, run_dir / UNREADABLE)))
    return Run(opt, data, get_task(vars(opt)), loader, Precision(opt.precision, comm.device), comm, run_dir)


def create_optimizer(opt: Options, modules: TrainedModules, masters: dict[Tensor, Tensor]) -> torch.optim.Optimizer:
    scales = lr_scales(modules.model, opt.num_classes, opt.layer_decay, opt.head_lr_scale)

    def lr_scale(name: str) -> float:
        return scales.get(name.removeprefix("model."), 1)

    return get_optimizer(modules, opt, masters, lr_scale)


def create_mixup(opt: Options) -> Mixup:
    return Mixup(opt.mixup_alpha if opt.mixup else 0, opt.cutmix_alpha if opt.cutmix else 0, opt.num_classes)


def set_up_training(args: Options, comm: ProcessGroup, stop: StopSignal, stack: ExitStack) -> tuple[Run, Training]:
    initial = read_initial_files(args, comm)
    opt, data = resolve_options(args, initial, comm)
    task, precision = get_task(vars(opt)), Precision(opt.precision, comm.device)
    starts_fine_tuning = opt.recipe == "finetune" and not initial.resumed

    # The model, its EMA and the teacher.
    model, has_new_head = create_model(opt, initial, comm)
    if starts_fine_tuning:
        opt = recipes.apply_layer_defaults(opt, model, has_new_head)
    if opt.zero_head and not initial.resumed:
        zero_head(model, opt.num_classes, task.class_priors(data.train))
    ema = EMA(model, opt.ema_decay) if opt.ema else None
    frozen_norms = freeze(model, opt.num_classes, opt.freeze)
    teacher = distillation = None
    if global_utils.has_teacher(opt):
        teacher = Teacher(opt, initial.teacher, checkpoint_metadata(opt, data), training_sizes(opt), comm.device)
        distillation = ProjectedFeatures(model, teacher, opt) if opt.teacher_feature_weight else None
        precision.convert(teacher)
    modules = TrainedModules(model, distillation, frozen_norms).to(comm.device)
    masters = precision.convert(modules)  # This casts in place, and returns the fp32 master copies that O2 needs.

    # The last options to be resolved are those that depend on the model.
    loaded_size = global_utils.largest_loaded_size(opt)
    dry_run = DryRun(modules, teacher, precision, comm, loaded_size, Size.of(opt.input_image_size))
    if opt.auto_batch_size:
        opt = resolve_auto_batch_size(opt, initial.resumed, dry_run)
    if starts_fine_tuning:
        opt = recipes.apply_lr_defaults(opt, model, has_new_head)
    if initial.other_fold and not initial.resumed:  # All folds of a cross-validation must get the same defaults.
        folds.check_fold_defaults(opt, initial.other_fold)

    # The optimizer, the learning-rate schedule and the data loader.
    ddp_model = wrap_for_ddp(dry_run, opt.fp16_allreduce)
    optimizer = create_optimizer(opt, modules, masters)
    bn_buffers = BatchNormBuffers(modules)
    scaler = GradScaler(opt.apex_loss_scale, precision, modules, masters, bn_buffers)
    lr_scheduler = global_utils.build_scheduler(opt, len(data.train), comm.size)
    run = create_run(opt, data, comm, stop, stack)

    # Logging.
    progress = Progress(opt.start_epoch)
    train_metric = utils.Metric("loss", comm)
    progress_meter = utils.ProgressMeter(progress, opt, task)
    csv_logger = utils.Logger(run.run_dir / LOG_CSV if comm.is_main else None)
    tensorboard = utils.TBLog(run.run_dir / TENSORBOARD if comm.is_main else None)
    trackers: list[utils.Tracker] = [progress_meter, csv_logger, tensorboard] if comm.is_main else []

    # Checkpoints. Anything with state_dict and load_state_dict can be added here. The keys are part of the format.
    components: dict[str, Stateful] = {
        "objective": ExtraState(modules),  # The layers that are trained with the model.
        "updater": OptimizerState(optimizer, scaler),
        **({"ema": ema} if ema else {}),
        "scheduler": lr_scheduler,
        "metric": train_metric,
        "logger": csv_logger,
        "curves": tensorboard,
        "unreadable": run.loader.unreadable,
    }
    all_buffers = [bn_buffers, BatchNormBuffers(ema.module)] if ema else [bn_buffers]
    metadata = checkpoint_metadata(opt, data)
    checkpointer = Checkpointer(metadata, model, progress, components, all_buffers, run.run_dir, comm)
    stack.callback(checkpointer.writer.close)
    if initial.resumed:
        checkpointer.restore(initial.resumed, initial.best)
    else:  # An earlier attempt may have logged without ever saving.
        csv_logger.clear()
        tensorboard.clear()
    if opt.wandb and comm.is_main:
        trackers.append(stack.enter_context(closing(utils.WandbLog(opt, checkpointer.run_id))))

    def local_flags() -> ControlFlags:
        return ControlFlags(
            stop=stop.is_requested(comm),
            loader_errors=run.loader.has_errors,
            save=checkpointer.minutes_since_save() > opt.save_minutes,
            refresh_progress_bar=progress_meter.is_stale(),
        )

    mixup = create_mixup(opt)
    messages.log_training_setup(opt, model, teacher.describe() if teacher else None, comm)
    stack.enter_context(maybe_compile(opt, modules, teacher, mixup, run.loader))
    return run, Training(
        model=model,
        ddp_model=ddp_model,
        teacher=teacher,
        mixup=mixup,
        criterion=task.build_criterion(opt, data.train).to(comm.device),
        optimizer=optimizer,
        scaler=scaler,
        lr_scheduler=lr_scheduler,
        ema=ema,
        bn_buffers=bn_buffers,
        progress=progress,
        timer=EpochTimer(progress, run.loader),
        flag_sync=UpdateFlagSync(comm, local_flags),
        train_metric=train_metric,
        progress_meter=progress_meter,
        csv_logger=csv_logger,
        trackers=trackers,
        checkpointer=checkpointer,
    )


# The three kinds of run. Each returns the content of result.json.


def train(args: Options, comm: ProcessGroup, stop: StopSignal, stack: ExitStack) -> dict[str, Any]:
    run_dir = args.to_dataclass(RunDir)
    if result := comm.on_main(lambda: resume.finished_result(run_dir, args)):
        return result
    comm.on_main(lambda: folds.check_fold_flags(args, run_dir))
    run, training = set_up_training(args, comm, stop, stack)
    opt, progress, checkpointer = run.opt, training.progress, training.checkpointer
    if comm.is_main:
        (run_dir / DONE).unlink(missing_ok=True)
        write_options(opt, run_dir)
        stack.enter_context(report.write_split_files_in_background(run_dir, run.data, opt.data_dir))

    torch.backends.cudnn.benchmark = not opt.deterministic
    stack.enter_context(settings.keep_freed_memory(comm.device))  # On a CPU, this avoids page faults in every step.
    stop.has_work_to_save = True
    try:
        with training.progress_meter.running(may_show_bar=stop.world.is_main):  # One bar, even for independent ranks.
            results = train_epochs(run, training)
    except (Stopped, DataError):  # All ranks raise these together, so the run can be saved.
        if progress.updates:
            checkpointer.save([LATEST])
            checkpointer.writer.wait()
            if comm.is_main:
                messages.log_stopped(opt, str(progress))
        raise

    if comm.is_main:
        checkpointer.writer.wait()
        report.write_results(run_dir, results, opt, run.data)
        if opt.num_cv_folds:
            folds.write_fold_predictions(run_dir, results.last, opt)
        resume.write_done_record(run_dir, results.to_dict(), progress.epoch, args, opt, run.data.history)
        messages.log_finished(opt, run_dir, results)
    return results.to_dict()


def evaluate(args: Options, comm: ProcessGroup, stop: StopSignal, stack: ExitStack) -> dict[str, Any]:
    """--evaluate_only"""
    initial = read_initial_files(args, comm)
    opt, data = resolve_options(args, initial, comm)
    comm.on_main(lambda: check_nothing_is_overwritten(opt))  # It may have inherited input files from the checkpoint.
    model, _ = create_model(opt, initial, comm)
    run = create_run(opt, data, comm, stop, stack)
    run.precision.convert(model)
    stack.enter_context(settings.keep_freed_memory(comm.device))

    evaluation = validate(run, model, run.precision)
    test = validate(run, model, run.precision, split="test") if data.test else None
    results = Results(evaluation, test=test, is_on_training_images=data.evaluates_training_images)
    log.info("%s", evaluation)
    if test:
        log.info("On the test split: %s", test)
    if results.is_on_training_images:
        log.info("These are the training images. The model has seen them, so this says nothing about new images.")
    if comm.is_main:
        report.write_results(run.run_dir, results, opt, data)
        write_options(opt, run.run_dir)
        report.write_split_files(run.run_dir, data, opt.data_dir)
    return results.to_dict()


def time_loader(args: Options, comm: ProcessGroup, stop: StopSignal, stack: ExitStack) -> dict[str, Any]:
    """--dataloader_testing"""
    opt, data = resolve_options(args, InitialFiles(teacher=read_teacher(args)), comm)
    run = create_run(opt, data, comm, stop, stack)
    for epoch in range(opt.start_epoch, opt.epochs):
        size = global_utils.loaded_size(opt, global_utils.training_size(opt, epoch))
        if epoch == opt.start_epoch:
            batch = next(run.loader.train_batches(epoch, 0, size))
            images, _ = create_mixup(opt)(batch.images, batch.targets, batch.rng)
            run.loader.save_preview(images, run.run_dir / BATCH_PREVIEW)
        log.info(
            "epoch %d: the loader made %s images/s", epoch + 1, f"{run.loader.measure_throughput(epoch, size):,.0f}"
        )
    return {}


def run_one(args: Options, comm: ProcessGroup, stop: StopSignal) -> dict[str, Any]:
    """Lock the run's folder, open its log, and carry the run out."""
    run_dir = args.to_dataclass(RunDir)
    procedure = evaluate if args.evaluate_only else time_loader if args.dataloader_testing else train
    with ExitStack() as stack:
        comm.on_main(lambda: stack.enter_context(run_dir.lock()))
        global_utils.create_logging(run_dir / LOG if comm.is_main else None, stop.world.rank)
        for note in args.notes:
            log.info("%s", note)
        try:
            with explain_out_of_memory("Lower --batch_size, or add --auto_batch_size to accumulate gradients."):
                return procedure(args, comm, stop, stack)
        except (UserError, RuntimeError, OSError) as error:
            log.debug("error: %s", error)  # This is for train.log. `run_command` prints it to the console.
            raise


def run_all(args: Options, owns_process: bool = True) -> dict[str, Any]:
    """Carry out the command's run, or each of its folds. `imtrain.train()` calls this without owning the process."""
    if args.deterministic:
        settings.use_deterministic_kernels()
    result: dict[str, Any] = {}
    with StopSignal(owns_process) as stop, init_distributed(args, owns_process) as world:
        stop.listen(world)
        global_utils.create_logging(rank=world.rank)
        comm = ProcessGroup(world.node) if args.independent_training else world
        top_dir = args.save_dir or world.on_main(new_run_dir)
        runs = list_runs(args, top_dir, world, comm)
        with stop.exit_together(comm):
            for run_args in runs:
                result = run_one(run_args, comm, stop)
        if trains_all_folds(args):
            global_utils.create_logging(rank=world.rank)  # This closes the last fold's train.log.
            result = world.on_main(lambda: folds.summarize_folds(Path(top_dir), args.num_cv_folds))
    return strict_json(result)


def main(argv: list[str]) -> None:
    run_all(parse_cmd_options(argv))


if __name__ == "__main__":
    run_command(main)
