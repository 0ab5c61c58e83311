#!/usr/bin/env bash
# Fine-tune a pretrained ResNet-18 on your own dataset, with one folder per class. Pass --data_dir.
# The other options are chosen to suit the data, and are printed at the start (see docs/fine-tuning.md).
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train "${save_flags[@]}" --arch timm:resnet18.a1_in1k --pretrained "$@"
