#!/usr/bin/env bash
# Fine-tune a pretrained ResNet-18 on your own class folders. Add --data_dir.
# The other options are chosen to suit the data, and the run prints them (docs/fine-tuning.md).
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
train "${own_folder[@]}" --arch timm:resnet18.a1_in1k --pretrained "$@"
