#!/usr/bin/env bash
# Evaluate a checkpoint: bash launch/evaluate.sh runs/demo/best.pth [--data_dir OTHER]
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train --evaluate_only --load_parameters_from "${1:?pass the checkpoint as the first argument}" "${@:2}"
