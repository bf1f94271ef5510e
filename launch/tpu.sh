#!/usr/bin/env bash
# Runs edm_jax on a Cloud TPU pod.
#
#   launch/tpu.sh [--dry-run] COMMAND [edm_jax's arguments]
#
#   create    requests the pod, and waits until it is active
#   copy      copies this checkout to every worker
#   install   installs Python, JAX and edm_jax there
#   run       starts the job on every worker, in the background
#   watch     waits for the job, and starts it again after a preemption, a move or a silent death
#   all       all of the above, in that order
#   logs      follows the first worker's output
#   delete    deletes the pod, which is billed until you do
#
# TPU_NAME, TPU_ZONE and TPU_TYPE (such as v5litepod-32) describe the pod. Optional: TPU_SPOT=1,
# TPU_RUNTIME, TPU_POLL_SECONDS, TPU_PACKAGES_DATE and gcloud's own CLOUDSDK_CORE_PROJECT.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Only packages published before this time are installed, so every worker and every restart gets the same versions.
packages_date=${TPU_PACKAGES_DATE:-2027-01-01T00:00:00Z}
dry_run=
if [[ ${1:-} == --dry-run ]]; then
  dry_run=1
  shift
fi

fail() {
  echo "Error: $*" >&2
  exit 1
}

# Quotes each argument for a shell, so that it arrives as one word and is never run.
quoted() {
  local argument quote="'\\''"
  for argument in "$@"; do
    printf "'%s' " "${argument//\'/$quote}"
  done
}

tpus() {
  if [[ $dry_run ]]; then
    printf '%q ' gcloud compute tpus "$@" "--zone=$TPU_ZONE" >&2
    echo >&2
  else
    gcloud compute tpus "$@" "--zone=$TPU_ZONE"
  fi
}

remotely() {
  tpus tpu-vm ssh "$TPU_NAME" "--worker=$1" "--command=$2"
}

state() {
  tpus queued-resources describe "$TPU_NAME" '--format=value(state.state)' || echo UNKNOWN
}

runtime() {
  case $TPU_TYPE in
    v4-*) echo tpu-ubuntu2204-base ;;
    v5litepod-*) echo v2-alpha-tpuv5-lite ;;
    v5p-*) echo v2-alpha-tpuv5 ;;
    v6e-*) echo v2-alpha-tpuv6e ;;
    *) fail "No runtime is known for $TPU_TYPE. Set TPU_RUNTIME. Chips after v6e need GKE or Compute Engine." ;;
  esac
}

pause() {
  sleep "${TPU_POLL_SECONDS:-60}"
}

# gcloud cannot copy to several workers if an SSH agent runs without its key. Exit status 2 means that none runs.
offer_key() {
  local key=$HOME/.ssh/google_compute_engine status=0
  ssh-add -l > /dev/null 2>&1 || status=$?
  [[ ! $dry_run ]] && ((status < 2)) || return 0
  [[ -f $key ]] || { mkdir -p "$HOME/.ssh" && ssh-keygen -t rsa -f "$key"; } || fail "Could not make the key $key."
  ssh-add -T "$key.pub" 2> /dev/null || ssh-add "$key" || fail "Your SSH agent needs the key $key. Add it with ssh-add."
}

create() {
  [[ ${TPU_TYPE:-} ]] || fail "Set TPU_TYPE, such as v5litepod-32."
  offer_key
  local version options=("--node-id=$TPU_NAME" "--accelerator-type=$TPU_TYPE")
  version=${TPU_RUNTIME:-$(runtime)}
  options+=("--runtime-version=$version")
  [[ ${TPU_SPOT:-0} == 0 ]] || options+=(--spot)
  tpus queued-resources create "$TPU_NAME" "${options[@]}"
  while [[ ! $dry_run ]]; do
    case $(state) in
      ACTIVE | SUSPENDING | SUSPENDED) return ;;
      FAILED) fail "The request for $TPU_NAME failed. Delete it, and check the quota in $TPU_ZONE." ;;
    esac
    pause
  done
}

copy() {
  local folder status=0
  offer_key
  folder=$(mktemp -d)
  tar -czf "$folder/edm_jax.tar.gz" -C "$root" --exclude=__pycache__ \
    edm_jax configs setup.cfg pyproject.toml README.md LICENSE
  tpus queued-resources scp "$folder/edm_jax.tar.gz" "$TPU_NAME:" --recurse --worker=all || status=$?
  rm -r "$folder"
  ((status == 0)) && remotely all 'mkdir -p job && tar -xzf edm_jax.tar.gz -C job'
}

install() {
  # The image's own Python is too old for this JAX.
  remotely all 'cd job && python3 -m pip install --quiet --user uv &&
    python3 -m uv venv --quiet --clear --python 3.12 .venv &&
    python3 -m uv pip install --quiet --python .venv "jax[tpu]" --editable ".[gcs]" --exclude-newer '"$(quoted "$packages_date")"
}

# The job holds a lock for as long as it lives, and so waits for an earlier one that is still ending.
run() {
  local job
  job="EDM_JAX_COORDINATOR=auto .venv/bin/python -m edm_jax.main $(quoted "$@"); echo \$? > exit-status"
  remotely all "cd job && exec 9> running && flock -w 600 9 && rm -f exit-status &&
    { nohup bash -c $(quoted "$job") >> log.txt 2>&1 < /dev/null & }"
}

# One of: running; the job's exit status; dead, without a status; moved, to hosts that have no job; unreachable.
job_state() {
  remotely 0 'if ! cd job 2> /dev/null; then echo moved; elif ! flock -n running true; then echo running;
    else cat exit-status 2> /dev/null || echo dead; fi' || echo unreachable
}

# A step that fails because the pod was taken away is no failure: watch will see that, and begin again.
set_up_and_run() {
  create
  if ! { copy && install && run "$@"; } && [[ $(state) == ACTIVE ]]; then
    fail "Setting up $TPU_NAME failed. It is still billed: mend the cause, or run delete."
  fi
}

delete() {
  tpus queued-resources delete "$TPU_NAME" --force --quiet
}

watch() {
  local status deaths=0 silences=0 billed="$TPU_NAME is billed until you run delete."
  while [[ ! $dry_run ]]; do
    pause
    status=$(job_state)
    [[ $status != 0 ]] || break
    [[ $status == unreachable ]] || silences=0
    # A preemption also ends the job, and takes a moment to show in the pod's state.
    [[ $status == running ]] || pause
    case $(state):$status in
      SUSPENDING:* | SUSPENDED:* | FAILED:*)
        echo "$TPU_NAME was preempted. Starting again on a new pod." >&2
        delete
        set_up_and_run "$@"
        ;;
      *:unreachable) ((++silences < 30)) || fail "The first worker has not answered 30 times in a row. $billed" ;;
      ACTIVE:running) ;;
      ACTIVE:143) run "$@" || true ;;
      ACTIVE:dead | ACTIVE:moved)
        ((++deaths <= 5)) || fail "The job has vanished $deaths times; logs may show why. $billed"
        echo "The job is $status. Starting it again." >&2
        # Maintenance may have replaced any of the workers.
        { copy && install && run "$@"; } || true
        ;;
      ACTIVE:*) fail "The job ended with status $status; logs shows why. $billed" ;;
    esac
  done
  [[ $dry_run ]] || echo "The job has finished. $billed" >&2
}

# Training writes to its workdir, and other modes to --out. Without that, scores, sweeps and tuning write into their one run.
needs_bucket() {
  local words=" $* " wanted='--workdir[= ]gs://'
  [[ ! $words =~ --mode[=\ ] || $words =~ --mode[=\ ]train ]] || wanted='--out[= ]gs://'
  [[ ! $words =~ --mode[=\ ]likelihood ]] || return 0
  if [[ $words =~ --mode[=\ ](evaluate|sweep|tune) && ! $words =~ --out[=\ ] && ! $words =~ --model.*--model ]]; then
    wanted='--model[= ]gs://[^, ]* '
  fi
  [[ $words =~ $wanted ]] ||
    fail "A pod's disks vanish with it, and its workers do not share them. Give --workdir or --out as gs://BUCKET/NAME."
}

command=${1:-help}
shift || true
if [[ ! $command =~ ^(create|copy|install|run|watch|all|logs|delete)$ ]]; then
  sed -n '2,/^set/s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"
  [[ $command =~ ^(help|--help|-h)$ ]] || fail "There is no command $command."
  exit
fi
[[ ${TPU_NAME:-} && ${TPU_ZONE:-} ]] || fail "Set TPU_NAME and TPU_ZONE."
[[ ! $command =~ ^(run|watch|all)$ ]] || needs_bucket "$@"
case $command in
  create) create ;;
  copy) copy ;;
  install) install ;;
  run) run "$@" ;;
  watch) watch "$@" ;;
  all)
    set_up_and_run "$@"
    watch "$@"
    ;;
  logs) remotely 0 'tail -n 100 -F job/log.txt' ;;
  delete) delete ;;
esac
