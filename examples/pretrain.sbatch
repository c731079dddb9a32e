#!/usr/bin/env bash
# Runs pretrain.toml on four machines of eight GPUs, in a folder that all of them share.
#
#   sbatch examples/pretrain.sbatch
#
# Ten minutes before its time is up, the job saves a checkpoint and ends. Submitted again, on any number of machines, it
# goes on from there.

#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@600

set -euo pipefail
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR

# A model this small fits one machine, so each holds a copy, and only sums of gradients cross the network.
srun --kill-on-bad-exit fp8 train --config examples/pretrain.toml --batch 4 --global-batch 128 --shard-ranks 8
