#!/usr/bin/env bash
# Runs a gatework command on all the GPUs of this machine, in a container built from this clone.
#
#   launch/gpu_node.sh check
#   launch/gpu_node.sh train --config=vmoe/cifar10 --workdir=runs/cifar10
#
# The command sees the current folder, and keeps downloads and compiled programs in runs/.home.
# DOCKER_FLAGS adds flags to `docker run`, as in DOCKER_FLAGS=--volume=/data:/data:ro.
set -euo pipefail
clone=$(cd "$(dirname "$0")/.." && pwd)
image=gatework:cuda

docker build --file="$clone/launch/Dockerfile" --build-arg=ACCELERATOR=cuda --tag="$image" \
  "$clone" >&2
mkdir -p runs/.home

# One process drives every GPU, so there is no --distributed. NCCL and train.workers need more
# shared memory than Docker's default, and `docker stop` has to leave time for a checkpoint.
# shellcheck disable=SC2086  # DOCKER_FLAGS may be several words.
exec docker run --rm --init --gpus=all --shm-size=32g --stop-timeout=300 \
  --user="$(id -u):$(id -g)" --env=USER=gatework --env=HOME="$PWD/runs/.home" \
  --volume="$PWD:$PWD" --workdir="$PWD" ${DOCKER_FLAGS:-} "$image" "$@"
