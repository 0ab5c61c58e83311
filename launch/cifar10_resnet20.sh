#!/usr/bin/env bash
# ResNet-20 on CIFAR-10 as in He et al. (2016, section 4.2), who report 91.25% top-1. Downloads the dataset.
# Their 32, 48 and 64 thousand iterations are rounded to whole epochs.
# Unlike the paper, this normalises each channel instead of subtracting a per-pixel mean, and uses mixed precision.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train "${save_flags[@]}" --dataset cifar10 --arch cifar_resnet20 --epochs 164 --batch_size 128 \
  --lr 0.1 --lr_mode step --lr_stage_list 82,123 --wd 1e-4 --no_bn_wd_skip "$@"
