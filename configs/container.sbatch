#!/bin/sh
# A container on each node: sbatch configs/container.sbatch IMAGE.sif train.py [ARGUMENTS]
# The image needs PyTorch and `pip install` of rsrun's wheel, but nothing of Slurm's.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:2
image=$1
shift

# A container may hide both MUNGE and your home directory, by which the nodes would know each other.
export RSRUN_SECRET="${RSRUN_SECRET:-$(openssl rand -hex 16)}"

# rsrun runs inside, beside the Python that it starts. It finds its place in Slurm's variables, so do not give
# --cleanenv or --containall.
srun apptainer exec --nv "$image" rsrun "$@"

# The same with pyxis, which has not been tried:
#   srun --container-image="$image" --container-mounts="$PWD:$PWD" --container-workdir="$PWD" rsrun "$@"
