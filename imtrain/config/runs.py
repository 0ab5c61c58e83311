"""Turn one command into its runs, which are several with cross-validation or --independent_training."""

import os
from functools import partial

from imtrain.config.options import PATH_FLAGS, Options
from imtrain.distributed.comm import ProcessGroup
from imtrain.results import run_dir as files
from imtrain.results.run_dir import RunDir, check_run_files, fold_name
from imtrain.system.errors import UserError


def _trains(args: Options) -> bool:
    return not (args.evaluate_only or args.dataloader_testing)


def trains_all_folds(args: Options) -> bool:
    return bool(args.num_cv_folds) and args.cv_id is None and _trains(args)


def list_runs(args: Options, top_dir: str, world: ProcessGroup, comm: ProcessGroup) -> list[Options]:
    """Return the options of each run that this process takes part in.

    Each has its own --save_dir and --cv_id, and the added values `top_dir` and `run_seed`. `comm` is the ranks that
    train together, which is all of `world` except with --independent_training.
    """
    rank, ranks = (world.rank, world.size) if args.independent_training else (0, 1)
    args = args.replaced(top_dir=top_dir, run_seed=args.seed + rank)
    if _trains(args):
        world.on_main(lambda: _check_top_folder(args.replaced(save_dir=top_dir)))
    if trains_all_folds(args):
        folds = list(range(args.num_cv_folds))[args.job_id or 0 :: args.num_job_splits][rank::ranks]
        runs = [args.replaced(save_dir=os.path.join(top_dir, fold_name(fold)), cv_id=fold) for fold in folds]
    else:
        run = args.replaced(save_dir=os.path.join(top_dir, f"rank{rank}") if args.independent_training else top_dir)
        runs = [run if _trains(run) else comm.on_main(partial(_use_subfolder_of_training_run, run))]
    for run in runs:
        comm.on_main(partial(check_nothing_is_overwritten, run))
    return runs


def _use_subfolder_of_training_run(args: Options) -> Options:
    """An evaluation or a loader test that is given a training run's folder writes into a subfolder of it."""
    run_dir = args.to_dataclass(RunDir)
    if args.evaluate_only and args.auto_resume and not (args.resume or args.load_parameters_from):
        file = run_dir.file_to_resume()
        args = args.replaced(resume=str(file) if file else None)
    if run_dir.has_training_run() or run_dir.has_folds():
        return args.replaced(save_dir=str(run_dir / ("evaluation" if args.evaluate_only else "loader_test")))
    return args


def _check_top_folder(args: Options) -> None:
    """A single run's result.json has the same name as the summary of folds, so one must not replace the other."""
    top = args.to_dataclass(RunDir)
    has_summary = top.has_folds() and (top / files.RESULT).exists() and not top.has_training_run()
    if top.checkpoints() if trains_all_folds(args) else has_summary:
        raise UserError(
            f"{top.path} contains another kind of run, whose results would be lost. Choose another --save_dir."
        )
    if trains_all_folds(args):
        check_run_files([top / name for name in (files.RESULT, files.REPORT, files.OUT_OF_FOLD)], _input_paths(args))


def _input_paths(args: Options) -> dict[str, list[str | None]]:
    """--resume is left out, because a resumed run is meant to replace its own checkpoints."""
    names = ("data_dir", *PATH_FLAGS, "classes", "load_parameters_from", "teacher_load_parameters_from")
    return {f"--{name}": [getattr(args, name)] for name in names}


def check_nothing_is_overwritten(args: Options) -> None:
    """Reject a folder in which the run would replace or delete a file of the user's."""
    run_dir = args.to_dataclass(RunDir)
    names = [files.UNREADABLE]
    if args.dataloader_testing:
        names += [files.BATCH_PREVIEW]
    else:
        names += [files.RESULT, files.REPORT, files.SPLIT, files.LEFT_OUT]
        names += [] if run_dir.is_options_file(args.config_file) else [files.OPTIONS]
    if _trains(args):
        names += [files.LOG_CSV, files.DONE, *(file.name for file in run_dir.checkpoints())]
        names += [files.OUT_OF_FOLD, files.DOUBTED] if args.num_cv_folds else []
    # A resume reads these before it writes anything, and has a better message for a damaged one.
    checked_later = [files.BEST, files.LATEST] if args.auto_resume else [files.BEST]
    check_run_files([run_dir / name for name in names], _input_paths(args), checked_later)
