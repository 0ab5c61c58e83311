"""Train or evaluate an image classifier.

Top to bottom: what a run is made of, train_one_epoch with the step, validate, the epochs, how a run is built, main.
"""

import sys

from global_utils import parse_cmd_options
from imtrain.config.options import Options
from imtrain.system.startup import collect_rarely

if __name__ == "__main__":
    parse_cmd_options(sys.argv[1:])  # Answer --help and refuse bad flags before torch takes seconds to import.
    collect_rarely()

import dataclasses
import logging
import time
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from torch import Tensor, nn

import global_utils
import utils
from imtrain.config import summary
from imtrain.config.assignments import Assignment, assign_runs, check_nothing_is_lost, trains_all_folds
from imtrain.config.feeding import build_sampler, open_feed
from imtrain.config.plan import Plan, fit_batch, fit_layers, fit_rates, make_plan
from imtrain.config.start import Start, read_start, read_teacher
from imtrain.data.loader import DataLoader
from imtrain.data.sampler import TrainingSampler
from imtrain.distributed.backends import init_distributed
from imtrain.distributed.comm import Pace, ProcessGroup, Replica, slow_rank, waiting_share
from imtrain.distributed.signals import StopSignal, UpdateVote
from imtrain.distributed.sync_bn import synced_batch_norm
from imtrain.models.build import Built, build_model
from imtrain.models.inspect import freeze, lr_scales, zero_head
from imtrain.results import advice
from imtrain.results.ending import Ending
from imtrain.results.folds import begin_fold, check_same_choices, summarise_folds
from imtrain.results.report import write_results
from imtrain.results.resume import done_record, earlier_result
from imtrain.results.run_dir import BATCH_PICTURE, BEST, CURVES, DONE, HISTORY, LATEST, LOG, RunDir, new_run_dir
from imtrain.results.scores import scores_by_class
from imtrain.results.split_files import write_split_files, writing_split_files
from imtrain.results.validation import OutputTable, Validation
from imtrain.results.wandb_log import WandbLog
from imtrain.system import settings
from imtrain.system.devices import explaining_out_of_memory
from imtrain.system.errors import DataError, Stopped, UserError, run_command
from imtrain.system.files import strict_json
from imtrain.system.sizes import Size
from imtrain.training.amp import LossScale, Precision, over_fp32_weights, without_emulation
from imtrain.training.compile import KernelFlags, tuned_kernels
from imtrain.training.distillation import Distillation, DistillationFlags
from imtrain.training.ema import EMA
from imtrain.training.objective import AroundTheModel, Objective
from imtrain.training.optimizers import OptimizerFlags, get_optimizer, named_as_undecayed
from imtrain.training.progress import EpochClock, Progress
from imtrain.training.rehearsal import Rehearsal
from imtrain.training.saving import Parts, Saver, ready_to_score
from imtrain.training.statistics import Snapshot, Statistics
from imtrain.training.teacher import Teacher, TeacherFlags
from imtrain.training.updater import Updater

log = logging.getLogger("imtrain")
Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Run:
    """What training, evaluation and the loader test all have."""

    opt: Options
    """Each flag with its settled value."""
    plan: Plan
    comm: ProcessGroup
    folder: RunDir
    feed: DataLoader
    stop: StopSignal


@dataclasses.dataclass(frozen=True)
class Training:
    """What only training has."""

    objective: Objective
    replica: Replica
    """The objective, wrapped so that its gradients are averaged over the ranks."""
    updater: Updater
    ema: EMA | None
    statistics: Statistics
    sampler: TrainingSampler
    scheduler: global_utils.LearningRateScheduler
    progress: Progress
    metric: utils.Metric
    meter: utils.ProgressMeter
    logger: utils.Logger
    trackers: list[utils.Tracker]
    saver: Saver

    def log(self, step: utils.Step, values: dict[str, float]) -> None:
        """To the console, train.log, log.csv, TensorBoard and the report."""
        for tracker in self.trackers:
            tracker.log(step, values)


def train_one_epoch(run: Run, training: Training) -> Pace:
    """Train from `progress.position` to the end of the epoch. Nothing in the step waits for the device."""
    opt, comm, precision, progress = run.opt, run.comm, run.plan.precision, training.progress
    size = global_utils.training_size(opt, progress.epoch)
    updates = training.sampler.updates(progress.epoch, progress.position)
    batches = run.feed.training(updates, global_utils.loaded_size(opt, size), progress.epoch)
    clock = EpochClock(progress, run.feed.loader, comm)
    vote = UpdateVote(comm, lambda: own_wishes(run, training))
    training.meter.begin_epoch()
    training.objective.train()

    for update in updates:
        before = training.statistics.snapshot()
        measured = []
        for number, request in enumerate(update.batches):
            images, targets, labels = next(batches)
            counted = request.counted  # Any images after these only fill a short batch up.
            with training.replica.batch(number, len(update.batches)), synced_batch_norm(comm, opt.sync_bn):
                with precision.autocast():
                    outcome = training.replica.module(images.to(precision.input_type), targets, size)
                if request is update.batches[-1]:
                    vote.send_ahead()
                # The ranks' gradients are averaged, so this makes the mean over the update's images, however few.
                loss = outcome.loss[:counted].sum() * (comm.size / update.samples)
                training.replica.backward(training.updater.scaled(loss))
            measured.append((outcome.means(labels, counted), counted))
        due = confer(run, training, vote, before)

        progress.lr = training.scheduler.get_lr()
        # A few leftover images would otherwise move the weights as far as a whole batch does.
        share = training.sampler.fullness(update) if run.plan.first_format > 1 else 1
        failed = training.updater.step(progress.lr * share)
        training.statistics.undo_if(failed, before)
        if training.ema:
            training.ema.update()
        for means, counted in measured:
            training.metric.update(means, counted * means["loss"].isfinite())
        training.scheduler.update_lr(update.samples)
        progress.position += update.samples
        progress.updates += 1
        after_update(run, training, due, clock, is_last=update is updates[-1])
    return clock.pace()


class Due(NamedTuple):
    save: bool
    refresh: bool


def own_wishes(run: Run, training: Training) -> tuple[bool, ...]:
    """To stop, to save, to refresh the progress bar, and to tell of trouble with the data."""
    is_overdue = training.saver.minutes_unsaved() > run.opt.save_minutes
    return run.stop.is_wanted(run.comm), is_overdue, training.meter.is_stale(), run.feed.has_news


def confer(run: Run, training: Training, vote: UpdateVote, before: Snapshot) -> Due:
    """The ranks' one vote in an update. It is read before the weights change, in case a rank has had no data."""
    run.stop.agreed, saves, refreshes, has_news = vote.read()
    try:
        if has_news:
            run.feed.share_news(run.stop.agreed)
    except (DataError, Stopped):
        training.statistics.go_back_to(before)
        raise
    return Due(saves, refreshes)


def after_update(run: Run, training: Training, due: Due, clock: EpochClock, is_last: bool) -> None:
    """Log, save or stop, on all ranks alike. Only these wait for the device."""
    progress, saver = training.progress, training.saver
    if is_last:
        for statistics in saver.statistics:  # From here on, all ranks evaluate the model that is saved.
            statistics.average(run.comm)
    saver.writer.check()
    clock.tick()
    logs = progress.updates % run.opt.print_freq == 0
    if logs or due.refresh or due.save or is_last or run.stop.agreed:
        training.updater.check_health(training.sampler.updates_per_epoch)
    if logs or due.refresh:
        means = training.metric.read()
        training.meter.refresh(means)
    if logs:
        training.log(utils.Step("update", progress.updates), means | {"lr": progress.lr})
    if run.stop.agreed:
        raise Stopped
    if due.save:
        saver.save([LATEST])


def validate(run: Run, model: nn.Module, precision: Precision, ema: EMA | None = None, name: str = "val") -> Validation:
    """Score the model, and its average if there is one, on every image of a split once."""
    split, scored = run.plan.data.splits[name], [(model.eval(), precision)]
    if ema:
        scored.append((ema.module, Precision(over_fp32_weights(precision.name), precision.device)))
    tables = [OutputTable(split, run.comm.device, utils.accuracy) for _ in scored]

    for batch in run.feed.validation(name, run.stop):
        for (module, own_precision), table in zip(scored, tables, strict=True):
            table.add(batch.indices, batch.labels, own_precision.logits(module, batch.images))

    outputs = [table.gather(run.comm) for table in tables]
    if not len(outputs[0].indices):
        raise DataError(f"no image in {split.root} can be read. {run.feed.unreadable.list_file} says why.")
    return Validation.of(split, *outputs)


def score_best(run: Run, training: Training, name: str = "val") -> Validation | None:
    best = training.saver.read_best()
    if best is None:
        return None
    precision, device = run.plan.precision, run.comm.device
    if best.precision != precision.name:  # It holds the EMA, or is from before a resume, perhaps on other hardware.
        precision = Precision(without_emulation(best.precision, device), device)
    model = ready_to_score(best, run.opt.arch, precision, run.plan.preprocessing.val_size)
    return validate(run, model, precision, name=name)


def log_epoch(run: Run, training: Training, pace: Pace, validation: Validation | None, val_seconds: float) -> None:
    progress, means, paces = training.progress, training.metric.read(), run.comm.gather(pace)
    values = {
        "lr": progress.lr,
        **{f"train_{name}": means.pop(name) for name in ("loss", "top1") if name in means},
        "train_time": progress.seconds,
        "images_per_s": progress.position / progress.seconds,
        "data_wait": progress.data_wait,
        **({"rank_wait": waiting_share(paces)} if run.comm.size > 1 else {}),
        "skipped_updates": int(training.updater.skipped_updates),
        **means,
    }
    if validation:
        values |= validation.ema.named("ema") if validation.ema else {}
        values |= validation.named("val") | {"val_time": val_seconds, "val_skipped": validation.skipped}
    row_before = training.logger.last_row
    training.log(utils.Step("epoch", progress.epoch), values)
    if validation:
        series, by_class = scores_by_class(validation.outputs, run.plan.data.classes)
        training.log(utils.Step(series, progress.epoch), by_class)
    if run.comm.is_main:
        advice.after_epoch(values, row_before, training.updater.scale.is_dynamic, slow_rank(paces))


def train_epochs(run: Run, training: Training) -> Ending:
    opt, progress, model = run.opt, training.progress, training.objective.model
    last = best = None
    while progress.epoch < opt.epochs:
        if opt.early_stop and progress.epochs_without_gain >= opt.early_stop:
            log.info("Stopping early: %d epochs brought no better score.", progress.epochs_without_gain)
            break
        pace = train_one_epoch(run, training)
        started, names, last = time.perf_counter(), [], None
        if (opt.epochs - 1 - progress.epoch) % opt.val_freq == 0:
            last = validate(run, model, run.plan.precision, training.ema)
            if last.non_finite and run.comm.is_main:
                log.warning("This epoch's model cannot be %s: its %s", BEST, advice.on_divergence(last))
            # Two scores can be compared only on the same images.
            if progress.best_scores and progress.best_scored_on != last.scored_on:
                best = score_best(run, training)
                progress.best_scores = best.scores if best else {}
                log.info("%s, on the validation images as they are now: %s", BEST, best.describe() if best else "gone")
            if progress.note_scores(last.better(opt.best_metric).scores, last.scored_on, opt.best_metric):
                best, names = last.better(opt.best_metric), [BEST]
        log_epoch(run, training, pace, last, time.perf_counter() - started)
        training.metric.reset()
        progress.next_epoch()

        if progress.epoch % opt.save_freq == 0:
            names.append(run.folder.numbered_name(progress.epoch))
        if last or names or run.comm.broadcast(training.saver.minutes_unsaved() > 1):
            # latest.pth comes last: if a kill comes between the files, the epoch's end is done again.
            training.saver.save([*names, LATEST], ema_is_best=last is not None and best is last.ema)

    # After a resume, there may have been no epoch left, or no better one.
    last = last or validate(run, model, run.plan.precision, training.ema)
    best = best or score_best(run, training)
    if (best or last).non_finite:
        raise UserError(f"no epoch has given a usable model. The last one's {advice.on_divergence(last)}")
    test = score_best(run, training, "test") if run.plan.data.test else None
    if test:
        log.info("%s on the test split: %s", BEST, test.describe())
    return Ending(last, best, progress.best_epoch, test, training.logger.rows)


# Building a run


def model_sizes(opt: Options) -> list[Size]:
    """The smallest and the largest image size of training."""
    return [global_utils.training_size(opt, 0), Size.of(opt.input_image_size)]


def starting_model(plan: Plan, start: Start) -> Built:
    opt = plan.opt
    settings.seed_everything(plan.assignment.seed, plan.comm.device)
    sizes = [*model_sizes(opt), plan.preprocessing.val_size]
    return build_model(plan.architecture, opt, start.weights, sizes, plan.comm, plan.settled())


def build_objective(plan: Plan, start: Start, model: nn.Module) -> Objective:
    opt, device = plan.opt, plan.comm.device
    frozen_norms = freeze(model, opt.num_classes, opt.freeze)
    distillation = None
    if global_utils.has_teacher(opt):
        teacher = Teacher(opt.to_dataclass(TeacherFlags), start.teacher, plan.describe(), model_sizes(opt), device)
        distillation = Distillation(model, teacher, opt.to_dataclass(DistillationFlags))
        plan.precision.convert(teacher.model)
    label_loss = utils.build_label_loss(opt, plan.data.train.counts(), len(plan.data.train))
    return Objective(model, label_loss, distillation, frozen_norms).to(device)


def build_updater(plan: Plan, objective: Objective, masters: dict[Tensor, Tensor]) -> Updater:
    opt = plan.opt
    scales = lr_scales(objective.model, opt.num_classes, opt.layer_decay, opt.head_lr_scale)

    def lr_scale(name: str) -> float:
        return scales.get(name.removeprefix("model."), 1)

    undecayed = named_as_undecayed(objective) if plan.first_format > 1 else set()
    optimizer = get_optimizer(objective, opt.to_dataclass(OptimizerFlags), masters, lr_scale, undecayed)
    scale = LossScale(opt.apex_loss_scale, plan.precision)
    return Updater(objective, optimizer, masters, scale, opt.grad_clip, opt.grad_clip_mode)


def open_run(plan: Plan, stop: StopSignal, held: ExitStack) -> Run:
    """Start the loader's workers, once the plan is final. `held` closes what a run opens."""
    summary.log_setting(plan)
    feed = held.enter_context(open_feed(plan, global_utils.largest_loaded_size(plan.opt)))
    feed.give_up_waiting(stop, plan.opt.dist_timeout)
    return Run(plan.opt, plan, plan.comm, plan.folder, feed, stop)


def build_training(plan: Plan, start: Start, stop: StopSignal, held: ExitStack) -> tuple[Run, Training]:
    built = starting_model(plan, start)
    plan, model = fit_layers(plan, start, built), built.model
    opt, comm, precision, folder = plan.opt, plan.comm, plan.precision, plan.folder
    if opt.zero_head and not start.resumes:
        zero_head(model, opt.num_classes, plan.data.tag_shares)
    ema = EMA(model, opt.ema_decay) if opt.ema else None
    objective = build_objective(plan, start, model)
    masters = precision.convert(objective)
    size = plan.preprocessing.size
    rehearsal = Rehearsal(
        objective, precision, global_utils.largest_loaded_size(opt), size, opt.num_classes if opt.multi_label else 0
    )
    if opt.auto_batch_size:
        plan = fit_batch(plan, start.resumed, rehearsal.largest_batch, global_utils.smart_round)
    plan = fit_rates(plan, start, built)
    opt = plan.opt  # From here on, the plan is final.
    if start.other_fold and not start.resumes:
        check_same_choices(start.other_fold, plan.settled())
    replica = rehearsal.replicate(comm, opt.fp16_allreduce)
    updater = build_updater(plan, objective, masters)
    scheduler = global_utils.build_scheduler(opt, len(plan.data.train), comm.size)
    run = open_run(plan, stop, held)

    progress = Progress(opt.start_epoch)
    metric = utils.Metric("loss", comm)
    meter = utils.ProgressMeter(progress, opt.epochs, len(plan.data.train), opt.num_classes)
    logger = utils.Logger(folder / HISTORY if comm.is_main else None)
    curves = utils.TBLog(folder / CURVES if comm.is_main else None)
    trackers: list[utils.Tracker] = [meter, logger, curves] if comm.is_main else []

    statistics = [Statistics(objective), Statistics(ema.module)] if ema else [Statistics(objective)]
    parts: Parts = {"objective": AroundTheModel(objective), "updater": updater, "ema": ema, "scheduler": scheduler}
    parts |= {"metric": metric, "logger": logger, "curves": curves, "unreadable": run.feed.unreadable}
    saver = Saver(plan.describe(), model, progress, parts, statistics, folder, comm, utils.save_checkpoint)
    held.callback(saver.writer.close)
    if start.resumed:
        saver.restore(start.resumed, start.best)
    else:  # An earlier start may have logged without ever saving.
        logger.clear()
        curves.clear()
    if opt.wandb and comm.is_main:
        trackers.append(held.enter_context(closing(WandbLog(opt.wandb, folder.path, saver.run_id, plan.settled()))))
    return run, Training(
        objective=objective,
        replica=replica,
        updater=updater,
        ema=ema,
        statistics=statistics[0],
        sampler=build_sampler(plan),
        scheduler=scheduler,
        progress=progress,
        metric=metric,
        meter=meter,
        logger=logger,
        trackers=trackers,
        saver=saver,
    )


# The three kinds of run


def train(assignment: Assignment, comm: ProcessGroup, stop: StopSignal, held: ExitStack) -> Result:
    folder, asked = assignment.folder, vars(assignment.asked)
    done = comm.on_main(lambda: global_utils.load_pyobj(folder / DONE) if (folder / DONE).exists() else None)
    if done and (result := earlier_result(done, asked, assignment.asked.given, folder)):
        return result
    comm.on_main(lambda: begin_fold(folder, asked, global_utils.load_pyobj))
    start = read_start(assignment.asked, comm)
    run, training = build_training(make_plan(assignment, start, comm), start, stop, held)
    del start  # It holds a whole checkpoint.
    opt, plan, progress = run.opt, run.plan, training.progress
    if comm.is_main:
        (folder / DONE).unlink(missing_ok=True)
        plan.write_options()
        held.enter_context(writing_split_files(folder, plan.data, opt.data_dir))
    summary.log_training(plan, training.objective)

    held.enter_context(
        tuned_kernels(opt.to_dataclass(KernelFlags), training.objective, run.feed, training.sampler, comm)
    )
    stop.has_work_to_save = True
    try:
        with training.meter.running(may_show_bar=stop.world.is_main):
            ending = train_epochs(run, training)
    except (Stopped, DataError):
        if progress.updates:
            training.saver.save_now()
        if progress.updates and comm.is_main:
            advice.after_stop(progress.place, assignment.top_dir, opt.auto_resume)
        raise

    if comm.is_main:
        training.saver.writer.wait()
        write_results(folder, ending, plan.settled(), opt.given)
        chosen, draw = plan.chosen_values(), plan.data.history.draw
        global_utils.save_pyobj(folder / DONE, done_record(ending.result(), progress.epoch, asked, chosen, draw))
        advice.after_training(folder, opt.arch, ending.shown, opt.best_metric, progress.best_epoch)
    return ending.result()


def evaluate(assignment: Assignment, comm: ProcessGroup, stop: StopSignal, held: ExitStack) -> Result:
    start = read_start(assignment.asked, comm)
    plan = make_plan(assignment, start, comm)
    comm.on_main(lambda: check_nothing_is_lost(plan.opt))  # It may have inherited its tables from the checkpoint.
    model = starting_model(plan, start).model
    plan.precision.convert(model)
    run = open_run(plan, stop, held)
    held.enter_context(settings.keeping_freed_memory(comm.device))
    validation = validate(run, model, plan.precision)
    test = validate(run, model, plan.precision, name="test") if plan.data.test else None
    ending = Ending(validation, test=test, is_on_training_images=plan.data.evaluates_training_images)
    log.info("%s", validation.describe())
    if test:
        log.info("On the test split: %s", test.describe())
    if plan.data.evaluates_training_images:
        log.info("These are the training images. The weights have seen them, so this says nothing about new ones.")
    if comm.is_main:
        write_results(plan.folder, ending, plan.settled(), plan.opt.given)
        plan.write_options()
        write_split_files(plan.folder, plan.data, plan.opt.data_dir)
    return ending.result()


def time_loader(assignment: Assignment, comm: ProcessGroup, stop: StopSignal, held: ExitStack) -> Result:
    plan = make_plan(assignment, Start(teacher=read_teacher(assignment.asked)), comm)
    opt, feed, sampler = plan.opt, open_run(plan, stop, held).feed, build_sampler(plan)
    for epoch in range(opt.start_epoch, opt.epochs):
        size = global_utils.loaded_size(opt, global_utils.training_size(opt, epoch))
        if epoch == opt.start_epoch:
            feed.save_first_batch(sampler.updates(epoch), size, epoch, plan.folder / BATCH_PICTURE)
        rate = feed.rate(sampler.updates(epoch), size, epoch)
        log.info("epoch %d: the loader made %s images/s", epoch + 1, f"{rate:,.0f}")
    return {}


def run_in_folder(assignment: Assignment, comm: ProcessGroup, stop: StopSignal) -> Result:
    opt, folder = assignment.asked, assignment.folder
    kind = evaluate if opt.evaluate_only else time_loader if opt.dataloader_testing else train
    with ExitStack() as held:
        comm.on_main(lambda: held.enter_context(folder.claimed()))
        global_utils.create_logging(folder / LOG if comm.is_main else None, stop.world.rank)
        for note in opt.notes:
            log.info("%s", note)
        try:
            with explaining_out_of_memory("Lower --batch_size, or add --auto_batch_size to train it in parts."):
                return kind(assignment, comm, stop, held)
        except (UserError, RuntimeError, OSError) as error:
            log.debug("error: %s", error)  # For train.log; the console gets it on the way out.
            raise


def run_all(opt: Options, owns_process: bool = True) -> Result:
    """All that the flags ask for. Returns what result.json holds. `imtrain.train()` does not own the process."""
    if opt.deterministic:
        settings.use_deterministic_kernels()
    result: Result = {}
    with StopSignal(owns_process) as stop, init_distributed(opt, owns_process) as world:
        stop.listen(world)
        global_utils.create_logging(rank=world.rank)
        comm = ProcessGroup(world.node) if opt.independent_training else world
        top_dir = opt.save_dir or world.on_main(new_run_dir)
        assignments = assign_runs(opt, top_dir, world, comm)
        with stop.leaving_together(comm):
            for assignment in assignments:
                result = run_in_folder(assignment, comm, stop)
        if trains_all_folds(opt):
            global_utils.create_logging(rank=world.rank)  # The last fold's train.log is complete.
            result = world.on_main(lambda: summarise_folds(top_dir, opt.num_cv_folds, global_utils.load_pyobj))
    return strict_json(result)


def main(argv: list[str]) -> None:
    run_all(parse_cmd_options(argv))


if __name__ == "__main__":
    run_command(main)
