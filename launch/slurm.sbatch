#!/usr/bin/env bash
# Run an experiment script under SLURM and requeue it at each time limit until it has finished:
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 12 --time 24:00:00 \
#     launch/slurm.sbatch launch/resnet50_torchvision_v1.sh --data_dir /data/imagenet
#SBATCH --job-name=imtrain
#SBATCH --requeue
#SBATCH --open-mode=append
# Three minutes before the time limit, SIGTERM goes to the ranks but not to this shell. scancel also ends the shell.
#SBATCH --signal=TERM@180

# Some versions of srun do not inherit this from sbatch.
[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
LAUNCHER=srun bash "$@"
status=$?
# Status 75 means that the run was stopped and saved. A failed run is not requeued, because it would fail again.
[ $status != 75 ] || scontrol requeue "$SLURM_JOB_ID"
exit $status
