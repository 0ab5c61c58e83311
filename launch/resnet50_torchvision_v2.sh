#!/usr/bin/env bash
# ResNet-50 with torchvision's second recipe (IMAGENET1K_V2), which reaches 80.9% top-1. Pass --data_dir.
# The label smoothing equals torch's 0.1. The original updates its EMA every 32 steps, and the decay here is the
# equivalent for an update at every step. Differences from the original:
# - The learning rate changes at every update instead of every epoch, and warms up from 0 instead of 1%.
# - The bias of the head has no weight decay.
# - The repeats of an image stay on one rank.
# - It uses mixed precision.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train "${save_flags[@]}" --dataset imagenet --arch resnet50 --epochs 600 --batch_size 1024 \
  --lr 0.5 --warmup 5 --wd 2e-5 --ema --ema_decay 0.999966 \
  --input_image_size 176 --val_image_size 224 --input_image_crop 0.9655 \
  --trivial_augment --augment_fill black --random_erase --random_erase_prob 0.1 --repeated_augment 4 \
  --label_smoothing --label_smoothing_eps 0.0999 --mixup --cutmix "$@"
