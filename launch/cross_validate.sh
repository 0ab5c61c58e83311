#!/usr/bin/env bash
# Five-fold cross-validation with the settings of finetune.sh. Pass --data_dir.
# result.json reports the mean and standard deviation over the folds.
# To divide the folds among several GPUs, set LAUNCHER=torchrun and pass --independent_training.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
exec bash "$root/launch/finetune.sh" "${save_flags[@]}" --num_cv_folds 5 "$@"
