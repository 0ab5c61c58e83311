"""The flags of timm's and torchvision's training scripts, and what to give in their place."""

# With underscores for their hyphens. A flag that differs from ours only in those needs no line.
COUNTERPARTS = {
    **dict.fromkeys(["--data", "--data_path"], "--data_dir"),
    **dict.fromkeys(["--output", "--output_dir", "--experiment"], "--save_dir"),
    **dict.fromkeys(["-j", "--workers"], "--workers_per_gpu"),
    **dict.fromkeys(["--img_size", "--input_size", "--train_crop_size"], "--input_image_size"),
    **dict.fromkeys(["--warmup_epochs", "--lr_warmup_epochs"], "--warmup"),
    **dict.fromkeys(["--sched", "--lr_scheduler"], "--lr_mode"),
    **dict.fromkeys(["--min_lr", "--lr_min"], "--target_lr"),
    **dict.fromkeys(["--decay_milestones", "--decay_epochs", "--lr_step_size"], "--lr_stage_list"),
    **dict.fromkeys(["--decay_rate", "--lr_gamma"], "--lr_stage_decay"),
    **dict.fromkeys(["--clip_grad", "--clip_grad_norm"], "--grad_clip"),
    **dict.fromkeys(["--opt_betas", "--opt_eps"], "--opt_kwargs"),
    **dict.fromkeys(["--amp", "--amp_dtype"], "--precision"),
    **dict.fromkeys(["--drop", "--drop_path"], "--model_kwargs"),
    **dict.fromkeys(["--aa", "--ra_magnitude"], "--rand_augment"),
    **dict.fromkeys(["--aug_repeats", "--ra_sampler", "--ra_reps"], "--repeated_augment"),
    **dict.fromkeys(["--crop_pct", "--val_resize_size"], "--input_image_crop"),
    **dict.fromkeys(["--initial_checkpoint", "--checkpoint", "--pretrained_path"], "--load_parameters_from"),
    **dict.fromkeys(["--log_wandb", "--wandb_project"], "--wandb"),
    "-b": "--batch_size_per_gpu",
    "--model": "--arch",
    "--class_map": "--classes",
    "--weights": "--pretrained",
    "--opt": "--optimizer",
    "--lr_base": "--lr_per_256",
    "--clip_mode": "--grad_clip_mode",
    "--grad_accum_steps": "--batches_per_allreduce",
    "--smoothing": "--label_smoothing_eps",
    "--scale": "--crop_scale",
    "--ratio": "--crop_ratio",
    "--reprob": "--random_erase_prob",
    "--no_aug": "--no_data_augment",
    "--train_interpolation": "--interpolation",
    "--val_crop_size": "--val_image_size",
    "--model_ema": "--ema",
    "--model_ema_decay": "--ema_decay",
    "--eval_metric": "--best_metric",
    "--val_interval": "--val_freq",
    "--test_only": "--evaluate_only",
    "--log_interval": "--print_freq",
    "--checkpoint_hist": "--keep_checkpoints",
    "--torchcompile": "--compile",
    "--device": "--gpu",
    "--use_deterministic_algorithms": "--deterministic",
}
NOT_NEEDED = {
    "--channels_last": "Models are put in that layout by default.",
    "--pin_mem": "The loader's memory is always page-locked.",
    "--sched_on_updates": "The rate always changes at each update.",
    "--use_multi_epochs_loader": "The loader's workers always last for the whole run.",
}


def counterpart(flag: str) -> str:
    """A sentence for an error message, or nothing."""
    name = flag[:2] + flag[2:].replace("-", "_")
    if name in NOT_NEEDED:
        return f" {NOT_NEEDED[name]}"
    return f" Did you mean {COUNTERPARTS[name]}?" if name in COUNTERPARTS else ""
