#!/usr/bin/env bash
# Set up .venv and train on generated images of shapes. Needs no dataset, and trains for about 30 s on two cores.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
[ -n "${IMTRAIN_PYTHON:-}" ] || bash "$root/launch/setup.sh"
train "${save_flags[@]}" --dataset demo --arch cifar_resnet20 \
  --epochs 6 --batch_size 64 --lr 0.05 --warmup 1 --nesterov "$@"
