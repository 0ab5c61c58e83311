#!/usr/bin/env bash
# Distil EfficientNet-B3 at 320 px into a small network, as ZenNAS does (scripts/Zen_NAS_ImageNet_flops400M.sh).
# Pass --data_dir. Differences from the original:
# - The student is MobileNetV3 with its default init, not a searched network, so no published accuracy applies.
# - There is no PCA lighting noise.
# - The stages for feature distillation are found by their stride.
# - Downscaling is antialiased.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train "${save_flags[@]}" --dataset imagenet --arch mobilenet_v3_large --epochs 480 --batch_size_per_gpu 64 \
  --lr_per_256 0.1 --warmup 5 --nesterov --wd 4e-5 --bn_momentum 0.01 \
  --interpolation bicubic --label_smoothing --random_erase --mixup --auto_augment \
  --teacher_arch timm:tf_efficientnet_b3.ns_jft_in1k --teacher_pretrained --teacher_input_image_size 320 \
  --teacher_logit_weight 1 --teacher_feature_weight 1 --ts_proj_no_bn --ts_proj_no_relu "$@"
