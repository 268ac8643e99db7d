#!/usr/bin/env bash
# Runs a gatework command on a slice of Spot TPU VMs, through any number of preemptions.
#
#   export ZONE=us-east5-b TPU=v6e-16
#   launch/tpu_vm.sh check --workdir=gs://BUCKET/check
#   launch/tpu_vm.sh train --config=vmoe/cifar10 --workdir=gs://BUCKET/run1
#
# It creates the slice, installs this clone on it, and deletes it at the end, also after Ctrl-C.
# Run it on a machine that stays on. docs/launching.md describes its settings.
set -uo pipefail

say() { echo "tpu_vm.sh: $*" >&2; }

stop() {
  say "$2"
  exit "$1"
}

[[ ${ZONE:-} && ${TPU:-} && $# -gt 0 ]] ||
  stop 2 "Usage: ZONE=us-east5-b TPU=v6e-16 $0 train --config=NAME --workdir=gs://BUCKET/RUN"
[[ " $* " == *" --workdir"[=\ ]gs://* ]] ||
  stop 2 "The VMs' disks are lost with them; give --workdir=gs://BUCKET/RUN."
case $TPU in
  v4-*) : "${RUNTIME:=tpu-ubuntu2204-base}" ;;
  v5litepod-*) : "${RUNTIME:=v2-alpha-tpuv5-lite}" ;;
  v5p-*) : "${RUNTIME:=v2-alpha-tpuv5}" ;;
  v6e-*) : "${RUNTIME:=v2-alpha-tpuv6e}" ;;
esac
[[ ${RUNTIME:-} ]] || stop 2 "No runtime version is known for TPU=$TPU; set RUNTIME."
: "${TPU_NAME:=gatework}" "${CREATE_FLAGS=--spot}" "${SETUP:=true}"
: "${MAX_FAILURES:=3}" "${POLL_SECONDS:=30}"

queue() { gcloud compute tpus queued-resources "$1" "$TPU_NAME" --zone="$ZONE" "${@:2}"; }

# Prints the queued resource's state: GONE if there is none, and UNKNOWN if gcloud keeps failing.
state() {
  for _ in {1..20}; do
    queue describe --format='value(state.state)' 2> "$scratch/error" && return
    if grep -q NOT_FOUND "$scratch/error"; then
      echo GONE
      return
    fi
    sleep "$POLL_SECONDS"
  done
  cat "$scratch/error" >&2
  echo UNKNOWN
}

create() {
  # shellcheck disable=SC2086  # CREATE_FLAGS may be several words.
  queue create --node-id="$TPU_NAME" --accelerator-type="$TPU" --runtime-version="$RUNTIME" \
    $CREATE_FLAGS
}

# A queued resource cannot be deleted while it is being provisioned or suspended.
delete() {
  for _ in {1..40}; do
    queue delete --force --quiet && return
    case $(state) in
      GONE) return 0 ;;
      UNKNOWN) return 1 ;;
    esac
    sleep "$POLL_SECONDS"
  done
  return 1
}

wait_until_active() {
  local now last=
  while true; do
    now=$(state)
    [[ $now == "$last" ]] || say "$TPU_NAME is $now."
    last=$now
    case $now in
      ACTIVE) return 0 ;;
      FAILED | SUSPENDING | SUSPENDED | DELETING | GONE | UNKNOWN) return 1 ;;
    esac
    sleep "$POLL_SECONDS"
  done
}

# Prints the state after a failure. A preempted slice may stop before its state shows that.
settled_state() {
  for _ in {1..6}; do
    [[ $(state) == ACTIVE ]] || break
    sleep "$POLL_SECONDS"
  done
  state
}

# The keep-alive messages end the connection to a VM that has vanished.
on_workers() {
  gcloud compute tpus tpu-vm ssh "$TPU_NAME" --zone="$ZONE" --worker=all \
    --ssh-flag=-oServerAliveInterval=30 --ssh-flag=-oConnectTimeout=30 \
    --command="$(printf '%q ' bash tpu_worker.sh "$@")"
}

# Any failure is status 1: the installers give 2 for a network error, and 2 would stop the script.
install() {
  gcloud compute tpus tpu-vm scp "$scratch/gatework.tar.gz" "$scratch/tpu_worker.sh" "$TPU_NAME:" \
    --zone="$ZONE" --worker=all && on_workers install "$SETUP" || return 1
}

clean_up() {
  if $ours && ! delete; then
    say "$TPU_NAME may still be billed. Delete it:"
    say "gcloud compute tpus queued-resources delete $TPU_NAME --zone=$ZONE --force"
  fi
  rm -rf "$scratch"
}

ours=false
scratch=$(mktemp -d) || exit
trap clean_up EXIT
trap 'exit 130' INT

# Packed once, so that every slice gets the same code, whatever happens to the clone meanwhile.
clone=$(dirname "$0")/..
tar -czf "$scratch/gatework.tar.gz" --exclude=__pycache__ -C "$clone" \
  pyproject.toml setup.py README.md configs convs2s gatework skim vmoe_jax || exit 2
cp "$clone/launch/tpu_worker.sh" "$scratch" || exit 2

if queue describe &> /dev/null; then
  stop 2 "$TPU_NAME exists already in $ZONE; delete it, or set another TPU_NAME."
fi
ours=true # From before the request, which Ctrl-C would not take back.
if ! create; then
  ours=false
  stop 2 "Cannot create $TPU_NAME."
fi

failures=0
installed=false
while true; do
  wait_until_active && { $installed || install; } && installed=true &&
    on_workers run "$1" --distributed "${@:2}"
  status=$?
  ((status != 0)) || exit 0

  if ((status == 2)); then now=$(state); else now=$(settled_state); fi
  case $now:$status in
    SUSPENDING:* | SUSPENDED:*)
      [[ $(queue describe --format='value(state.stateInitiator)') != USER ]] ||
        stop 1 "Someone else has deleted $TPU_NAME."
      say "$TPU_NAME was preempted."
      ;;
    DELETING:* | GONE:*) stop 1 "Someone else has deleted $TPU_NAME." ;;
    UNKNOWN:*) stop 1 "gcloud cannot tell the state of $TPU_NAME." ;;
    ACTIVE:2) stop 2 "Correct the mistake above, and run this again." ;;
    ACTIVE:143) say "The run was told to stop, and now resumes." ;;
    *)
      failures=$((failures + 1))
      say "Failure $failures of $MAX_FAILURES: status $status, and $TPU_NAME is $now."
      [[ $now != FAILED ]] || queue describe --format='value(state)' >&2
      ((failures < MAX_FAILURES)) || exit "$status"
      ;;
  esac
  if [[ $now != ACTIVE ]]; then
    installed=false
    { delete && create; } || stop 1 "Cannot create $TPU_NAME again. Run this again to resume."
  fi
done
