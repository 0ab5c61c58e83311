#!/usr/bin/env bash
# ResNet-50 with recipe A3 of "ResNet strikes back" (Wightman et al., 2021), for which timm reports 78.1% top-1.
# Pass --data_dir. Differences from the original:
# - Resizing and RandAugment always use bicubic interpolation, instead of choosing bilinear or bicubic at random.
# - The learning rate changes at every update, and starts and ends at 0.
# - It uses bf16 instead of fp16.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train "${save_flags[@]}" --dataset imagenet --arch timm:resnet50 --epochs 100 --batch_size 2048 --auto_batch_size \
  --optimizer lamb --lr 8e-3 --warmup 5 --wd 0.02 \
  --input_image_size 160 --val_image_size 224 --input_image_crop 0.95 --interpolation bicubic \
  --rand_augment 6 --mixup --mixup_alpha 0.1 --cutmix --bce_loss --bce_target_thresh 0.2 "$@"
