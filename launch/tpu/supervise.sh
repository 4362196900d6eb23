# shellcheck shell=bash disable=SC2154 # tpu.sh sets the options
# `tpu.sh run`: look at the TPU and its workers again and again, and do what their state needs.

MAX_SILENT_POLLS=20
states=''
failures=0 silent_polls=0
requested=false # by this command, which may therefore delete it
expected=false  # to exist
replacing=false was_active=false installed=false started=false

any_worker() {
  grep -Eq ": ($1)( |\$)" <<<"$states"
}

any_worker_but() {
  grep -Evq ": ($1)( |\$)" <<<"$states"
}

check_same_flags() {
  any_worker "running flags $(flags_checksum)" ||
    refuse "$name is running a job with other flags. Stop it, or use another name."
}

# End with a status and a message, and never leave a TPU behind without saying so.
conclude() {
  local status=$1
  shift
  if [[ $state != ABSENT ]]; then
    if $requested && ! $keep && { workdir_is_durable || ! $was_active; } && delete_tpu; then
      say "$name is deleted."
    else
      say "$name is kept. $(how_to_delete)"
    fi
  fi
  say "$*"
  exit "$status"
}

how_to_delete() {
  printf 'It is billed until you run: '
  quote "$0" delete "$name" "--zone=$zone" ${project:+"--project=$project"}
}

count_failure() {
  failures=$((failures + 1))
  ((failures < max_failures)) || conclude 1 "error: $1 Giving up after $failures failures in a row."
  say "$1 That is failure $failures of $max_failures."
}

# The trainer may be well, so nothing is deleted.
count_silence() {
  silent_polls=$((silent_polls + 1))
  ((silent_polls >= MAX_SILENT_POLLS)) || return 0
  keep=true
  conclude 1 "error: No answer $silent_polls times in a row. The same command takes over again."
}

# A queued resource that has failed or been preempted never comes back; it can only be replaced.
discard() {
  if $was_active; then
    workdir_is_durable || conclude 1 "error: $name is gone, and the workdir on its disk with it."
    say "$name was preempted."
    failures=0 # workers that lost a peer to it have not failed
  elif $requested && [[ $state == FAILED ]]; then
    show_failure >&2 || true
    count_failure "The request for $name failed."
  fi
  replacing=true expected=false was_active=false installed=false started=false
  delete_tpu || count_failure "$name could not be deleted."
}

request() {
  if request_tpu; then
    requested=true expected=true
  elif $replacing; then
    count_failure "The new request for $name was refused."
  else
    say "error: The request for $name was refused; gcloud's message is above."
    exit 1
  fi
}

begin() {
  if any_worker running; then
    check_same_flags
    say "Training is running already; watching it."
    started=true
  elif ! $installed && ! install_on_workers >&2; then
    count_failure "Installing failed."
  elif start_workers >&2; then
    installed=true started=true
  else
    installed=false
    count_failure "Starting failed."
  fi
}

# No worker is running any more.
judge() {
  started=false
  if ! any_worker_but 'exit 0'; then
    conclude 0 "Training is done."
  elif any_worker stopped; then
    keep=true
    conclude 75 "Training was stopped. The same command resumes it."
  elif ! any_worker_but 'exit (0|75)'; then
    say "Training saved and stopped on a signal; resuming."
    failures=0
  else
    quietly show_logs >&2 || true
    printf '%s\n' "$states" >&2
    if any_worker 'exit 2'; then
      conclude 2 "error: jaxrl refused the config or an input; its message is above."
    fi
    count_failure "Training failed."
  fi
}

tend_workers() {
  states=$(worker_states) || { count_silence && return; }
  silent_polls=0
  if ! $started; then
    begin
  elif ! any_worker running; then
    judge
  elif any_worker_but running; then
    ask_workers reap "$grace" >/dev/null || true
  fi
}

tend() {
  if $expected && [[ $state == ABSENT || $state == *user ]]; then
    say "error: Someone deleted $name, so it is not requested again."
    exit 1
  fi
  [[ $state == ACTIVE ]] || silent_polls=0
  case $state in
    ABSENT) request ;;
    FAILED | SUSPENDED*) discard ;;
    ACTIVE) expected=true was_active=true && tend_workers ;;
    SUSPENDING* | DELETING) ;;
    *) expected=true ;;
  esac
}

supervise() {
  exec 3>&2 # a signal may come while `quietly` has taken stderr
  trap 'say "No longer watching; training goes on. $(how_to_delete)" 2>&3; exit 130' INT TERM HUP
  read_state # a first error, such as a missing login, is not worth a retry
  tend
  while true; do
    sleep "$poll"
    if read_state; then tend; else count_silence; fi
  done
}
