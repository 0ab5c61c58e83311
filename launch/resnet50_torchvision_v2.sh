#!/usr/bin/env bash
# ResNet-50 by torchvision's second recipe (IMAGENET1K_V2), which reports 80.9 top-1. Add --data_dir.
# The smoothing is torch's 0.1, and the EMA decay is the source's (every 32nd step) spread over all steps.
# Differences: the rate changes each update, not each epoch, and warms up from 0, not 1%; the head's bias has no decay;
# repeats of an image stay on one rank; mixed precision.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train "${own_folder[@]}" --dataset imagenet --arch resnet50 --epochs 600 --batch_size 1024 \
  --lr 0.5 --warmup 5 --wd 2e-5 --ema --ema_decay 0.999966 \
  --input_image_size 176 --val_image_size 224 --input_image_crop 0.9655 \
  --trivial_augment --augment_fill black --random_erase --random_erase_prob 0.1 --repeated_augment 4 \
  --label_smoothing --label_smoothing_eps 0.0999 --mixup --cutmix "$@"
