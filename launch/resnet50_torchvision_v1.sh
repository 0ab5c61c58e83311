#!/usr/bin/env bash
# ResNet-50 with torchvision's first recipe (references/classification), which reaches 76.1% top-1 on 8 GPUs.
# Pass --data_dir. Unlike the original, this uses mixed precision if the hardware supports it.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train "${save_flags[@]}" --dataset imagenet --arch resnet50 --epochs 90 --batch_size 256 \
  --lr 0.1 --lr_mode step --lr_stage_list 30,60 --wd 1e-4 --no_bn_wd_skip "$@"
