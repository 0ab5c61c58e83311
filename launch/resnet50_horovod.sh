#!/usr/bin/env bash
# ResNet-50 as in Horovod's large-batch example (examples/pytorch/pytorch_imagenet_resnet50.py), which reports no
# accuracy. Pass --data_dir, and set LAUNCHER to horovodrun or any other launcher.
# Unlike the original, this uses mixed precision if the hardware supports it.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train "${save_flags[@]}" --dataset imagenet --arch resnet50 --epochs 90 --batch_size_per_gpu 32 \
  --lr_per_256 0.1 --warmup 5 --warmup_from one_worker --lr_mode step --lr_stage_list 30,60,80 \
  --wd 5e-5 --no_bn_wd_skip "$@"
