#!/usr/bin/env bash
# What tpu_vm.sh runs on each VM of a slice: `install SETUP`, and then `run ARGUMENTS`.
# gcloud repeats a command when its connection drops, so both are safe to repeat.
set -euo pipefail

install() {
  mkdir -p source
  tar -xzf gatework.tar.gz -C source
  # The image's own Python is too old, and uv fetches a newer one.
  [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --target=tools uv
  [[ -d venv ]] || tools/bin/uv venv --python=3.12 venv
  tools/bin/uv pip install --quiet --python=venv/bin/python './source[tpu]'
  if [[ ! -e setup.done ]]; then
    bash -ec "$1"
    touch setup.done
  fi
}

# Starts gatework unless it is running, shows its output, and exits with its status. It runs in a
# session of its own, which outlives the connection, and holds a lock for as long as it lasts.
run() {
  exec 9> run.lock
  if flock --nonblock 9; then
    rm -f run.status
    : > run.log
    setsid bash -c 'venv/bin/gatework "$@" 9>&-; echo $? > run.status' gatework "$@" \
      < /dev/null &>> run.log &
  fi
  exec 9>&-
  flock --shared run.lock true &
  tail --pid=$! --sleep-interval=0.2 --lines=100 --follow run.log
  [[ -s run.status ]] || exit 1
  exit "$(< run.status)"
}

"$@"
