"""Which runs this process takes part in, and in which folders. One command can be several folds, or a run per rank."""

import dataclasses
import os
from functools import partial

from imtrain.config.options import PATH_FLAGS, Options
from imtrain.distributed.comm import ProcessGroup
from imtrain.results.run_dir import (
    BATCH_PICTURE,
    BEST,
    DONE,
    DOUBTED,
    HISTORY,
    LATEST,
    LEFT_OUT,
    OPTIONS,
    OUT_OF_FOLD,
    REPORT,
    RESULT,
    SPLIT,
    UNREADABLE,
    RunDir,
    check_run_files,
    fold_name,
)
from imtrain.system.errors import UserError


@dataclasses.dataclass(frozen=True)
class Assignment:
    asked: Options
    """As parsed, but with this run's own --save_dir and --cv_id."""
    top_dir: str
    """The command's --save_dir."""
    seed: int

    @property
    def folder(self) -> RunDir:
        return self.asked.to_dataclass(RunDir)


def trains_all_folds(opt: Options) -> bool:
    return bool(opt.num_cv_folds) and opt.cv_id is None and not (opt.evaluate_only or opt.dataloader_testing)


def assign_runs(opt: Options, top_dir: str, world: ProcessGroup, comm: ProcessGroup) -> list[Assignment]:
    """`cluster` is the ranks that train together: all of `world`, or with --independent_training, this one."""
    rank, ranks = (world.rank, world.size) if opt.independent_training else (0, 1)
    world.on_main(lambda: _check_top_folder(opt.replaced(save_dir=top_dir)))
    if trains_all_folds(opt):
        folds_of_job = list(range(opt.num_cv_folds))[opt.job_id or 0 :: opt.num_job_splits]
        own_folds = folds_of_job[rank::ranks]
        runs = [opt.replaced(save_dir=os.path.join(top_dir, fold_name(fold)), cv_id=fold) for fold in own_folds]
    else:
        folder = os.path.join(top_dir, f"rank{rank}") if opt.independent_training else top_dir
        runs = [_aside_unless_training(opt.replaced(save_dir=folder), comm)]
    for run in runs:
        comm.on_main(partial(check_nothing_is_lost, run))
    return [Assignment(run, top_dir, opt.seed + rank) for run in runs]


def _check_top_folder(opt: Options) -> None:
    """A run's result.json and the summary of folds have the same name."""
    if opt.evaluate_only or opt.dataloader_testing:
        return
    top = opt.to_dataclass(RunDir)
    holds_summary = top.holds_folds() and (top / RESULT).exists() and not top.holds_a_run()
    if top.checkpoints() if trains_all_folds(opt) else holds_summary:
        raise UserError(
            f"{top.path} holds another kind of run, whose results would be lost. Choose another --save_dir."
        )
    if trains_all_folds(opt):
        check_run_files([top / name for name in (RESULT, REPORT, OUT_OF_FOLD)], _inputs(opt))


def _inputs(opt: Options) -> dict[str, list[str | None]]:
    """Without --resume, as replacing its own checkpoints is what a resumed run is for."""
    names = ("data_dir", *PATH_FLAGS, "classes", "load_parameters_from", "teacher_load_parameters_from")
    return {f"--{name}": [getattr(opt, name)] for name in names}


def check_nothing_is_lost(opt: Options) -> None:
    """Refuse a folder in which the run would replace or delete a file of the user's."""
    folder = opt.to_dataclass(RunDir)
    names = [UNREADABLE]
    if opt.dataloader_testing:
        names += [BATCH_PICTURE]
    else:
        names += [RESULT, REPORT, SPLIT, LEFT_OUT]
        names += [] if folder.holds_config(opt.config_file) else [OPTIONS]
    if not (opt.dataloader_testing or opt.evaluate_only):
        names += [HISTORY, DONE, *(file.name for file in folder.checkpoints())]
        names += [OUT_OF_FOLD, DOUBTED] if opt.num_cv_folds else []
    # A resume reads these before it writes, and says more about one that is damaged.
    read_first = [BEST, LATEST] if opt.auto_resume else [BEST]
    check_run_files([folder / name for name in names], _inputs(opt), read_first)


def _aside_unless_training(opt: Options, comm: ProcessGroup) -> Options:
    """An evaluation or a loader test may be given a training command's flags, and so its folder."""
    if not (opt.evaluate_only or opt.dataloader_testing):
        return opt
    folder = opt.to_dataclass(RunDir)
    if opt.evaluate_only and opt.auto_resume and not (opt.resume or opt.load_parameters_from):
        file = comm.on_main(folder.file_to_resume)
        opt = opt.replaced(resume=str(file) if file else None)
    name = "evaluation" if opt.evaluate_only else "loader_test"
    return opt.replaced(save_dir=str(comm.on_main(lambda: folder.aside_from_training(name))))
