#!/usr/bin/env bash
# Train on a Cloud TPU VM or pod.
#
#   launch/tpu.sh COMMAND NAME --zone=ZONE [OPTION...] [-- FLAGS OF jaxrl train]
#
#   run      create, setup and start; resume after preemption; delete at the end
#   create   request the TPU and wait for it
#   setup    ship the code and install it
#   start    start `jaxrl train` on every worker, detached
#   status   the TPU's state, and each worker's
#   logs     the end of each worker's log
#   stop     save and stop; this also ends a `run`
#   delete   delete the TPU and its disks
#
#   --zone=ZONE  --project=PROJECT
#   --type=TYPE              one slice, such as v5e-64; for run and create
#   --slices=N               default 1
#   --spot | --reserved      default: on demand
#   --service-account=EMAIL  the workers' identity
#   --runtime-version=NAME   default: by the type
#   --create-flag=FLAG       for gcloud's create, such as --network=x; repeatable
#   --connect-flag=FLAG      for gcloud's ssh and scp, such as --tunnel-through-iap; repeatable
#   --ship=PATH              a further file or folder below the working directory; repeatable
#   --requirements=FILE      further packages to install
#   --env=NAME               a variable to pass on, as HF_TOKEN and WANDB_API_KEY are; repeatable
#   --shared-workdir         the workdir is a mount that all workers share and that outlives them
#   --keep                   run does not delete the TPU at the end
#   --max-failures=N         run gives up after N in a row; default 5
#   --poll=SECONDS           between two looks at the TPU; default 30
#   --grace=SECONDS          for a trainer to end before it is killed; default 300
#   --lines=N  --follow      for logs; default 20 lines
#   --dry-run                print the gcloud commands, and run none
set -euo pipefail
source "$(dirname "$0")/lib.sh"
source "$ROOT/launch/tpu/cloud.sh"
source "$ROOT/launch/tpu/bundle.sh"
source "$ROOT/launch/tpu/supervise.sh"

action='' name='' zone='' project='' type='' runtime='' capacity='' requirements=''
slices=1 max_failures=5 poll=30 grace=300 lines=20
shared_workdir=false keep=false follow=false
create_flags=() connect_flags=() shipped=()

read_options() {
  while (($#)); do
    case $1 in
      --zone=*) zone=${1#*=} ;;
      --project=*) project=${1#*=} ;;
      --type=*) type=${1#*=} ;;
      --slices=*) slices=$(count_in "$1") ;;
      --spot | --reserved)
        [[ ${capacity:-$1} == "$1" ]] || refuse "Give --spot or --reserved, not both."
        capacity=$1
        ;;
      --service-account=*) create_flags+=("$1") ;;
      --runtime-version=*) runtime=${1#*=} ;;
      --create-flag=*) create_flags+=("${1#*=}") ;;
      --connect-flag=*) connect_flags+=("${1#*=}") ;;
      --ship=*) shipped+=("${1#*=}") ;;
      --requirements=*) requirements=${1#*=} ;;
      --env=*) add_secret "${1#*=}" ;;
      --shared-workdir) shared_workdir=true ;;
      --keep) keep=true ;;
      --max-failures=*) max_failures=$(count_in "$1") ;;
      --poll=*)
        poll=${1#*=}
        [[ $poll =~ ^[0-9]*\.?[0-9]+$ ]] || refuse "$1 must be a number of seconds."
        ;;
      --grace=*) grace=$(count_in "$1") ;;
      --lines=*) lines=$(count_in "$1") ;;
      --follow) follow=true ;;
      --dry-run) dry_run=true ;;
      -h | --help) usage && exit ;;
      --) shift && train_flags=("$@") && break ;;
      -*) unknown_option "$1" ;;
      *)
        [[ -z $name ]] || refuse "Unexpected '$1'. Options are written --name=value."
        if [[ -z $action ]]; then action=$1; else name=$1; fi
        ;;
    esac
    shift
  done
}

workdir_is_durable() {
  $shared_workdir || [[ $(train_flag --workdir) == gs://?* ]]
}

check_workdir() {
  local remedy="Use --workdir=gs://..., or --shared-workdir if it is a lasting, shared mount."
  workdir_is_durable && return
  ((hosts * slices == 1)) ||
    refuse "The $((hosts * slices)) hosts do not share $(train_flag --workdir). $remedy"
  [[ $capacity != --spot ]] || refuse "Preemption would erase $(train_flag --workdir). $remedy"
}

command_run() {
  choose_hardware
  check_train_flags
  check_workdir
  check_ssh_agent
  make_bundle
  if $dry_run; then
    request_tpu
    install_on_workers
    start_workers
    worker_states
    if ! $keep && workdir_is_durable; then delete_tpu; fi
  else
    supervise
  fi
}

command_create() {
  choose_hardware
  if $dry_run; then request_tpu && return; fi
  read_state
  case $state in
    FAILED | SUSPENDED*)
      delete_tpu
      request_tpu
      ;;
    ABSENT) request_tpu ;;
    *) say "$name exists already." ;;
  esac
  while read_state && [[ $state != ACTIVE ]]; do
    [[ $state != FAILED && $state != SUSPENDED* && $state != ABSENT ]] || explain_failure
    sleep "$poll"
  done
  [[ $state == ACTIVE ]]
}

command_setup() {
  check_ssh_agent
  make_bundle
  install_on_workers
}

command_start() {
  check_train_flags
  if $dry_run; then
    if [[ -n $type ]]; then read_tpu_type "$type" && check_workdir; fi
    start_workers
    return
  fi
  read_hardware
  check_workdir
  states=$(worker_states)
  if any_worker running; then
    check_same_flags
    say "Training is running already."
  else
    start_workers
  fi
}

command_status() {
  if $dry_run; then
    list_tpus
  else
    read_state
    [[ $state == ACTIVE ]] || return 0
  fi
  worker_states
}

command_logs() {
  if $follow; then
    # gcloud reaches 64 workers at a time, and would wait for ever for the first 64 to end.
    remote_shell "$(worker_command logs "$lines" true)" --batch-size=all
  else
    show_logs
  fi
}

command_stop() {
  ask_workers stop "$grace"
}

command_delete() {
  delete_tpu
}

read_options "$@"
declare -F "command_$action" >/dev/null ||
  refuse "The command must be run, create, setup, start, status, logs, stop or delete; see --help."
check_name "$name"
[[ -n $zone ]] || refuse "Give --zone."
need_program gcloud
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"command_$action"
