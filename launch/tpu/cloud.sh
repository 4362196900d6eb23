# shellcheck shell=bash disable=SC2154 # tpu.sh sets the options
# Every call to gcloud. The TPU is a queued resource; gcloud calls each of its slices a node.

WORKER=jaxrl-worker.sh
state=''

queued() {
  perform gcloud compute tpus queued-resources "$@" "--zone=$zone" \
    ${project:+"--project=$project"} --quiet </dev/null 3>&-
}

choose_hardware() {
  [[ -n $type ]] || refuse "Give --type, such as --type=v5e-64."
  read_tpu_type "$type"
  case $generation in
    v4) accelerator=v4-$size runtime=${runtime:-tpu-ubuntu2204-base} ;;
    v5e) accelerator=v5litepod-$size runtime=${runtime:-v2-alpha-tpuv5-lite} ;;
    v5p) accelerator=v5p-$size runtime=${runtime:-v2-alpha-tpuv5} ;;
    v6e) accelerator=v6e-$size runtime=${runtime:-v2-alpha-tpuv6e} ;;
    7x) accelerator=tpu7x-$size ;;
  esac
  [[ -n $runtime ]] ||
    refuse "No runtime is known for $type. Use launch/gke.sh, or give --runtime-version."
}

request_tpu() {
  local nodes=--node-id=$name
  ((slices == 1)) || nodes=--node-count=$slices
  queued create "$name" "$nodes" "--accelerator-type=$accelerator" "--runtime-version=$runtime" \
    ${capacity:+"$capacity"} ${create_flags[@]+"${create_flags[@]}"}
}

delete_tpu() {
  queued delete "$name" --force
}

# Unlike describe, list tells a TPU that does not exist from a request that failed.
list_tpus() {
  queued list '--format=value(name.basename(),state.state,state.stateInitiator)'
}

# Set state, which is ABSENT without a TPU, and report a change.
read_state() {
  local listing initiator before=$state
  listing=$(list_tpus) || return
  read -r _ state initiator <<<"$(awk -v name="$name" '$1 == name' <<<"$listing")"
  state=${state:-ABSENT}
  # A forced deletion passes through the same states as a preemption.
  if [[ $state$initiator == SUSPEND*USER ]]; then state+=" by a user"; fi
  [[ $state == "$before" ]] || say "$name is $state."
}

# Set hosts, slices and capacity from the TPU that exists.
read_hardware() {
  local found fields='tpu.nodeSpec[0].node.acceleratorType,tpu.nodeSpec.len()'
  found=$(queued describe "$name" "--format=value($fields)")
  read -r type slices <<<"$found"
  read_tpu_type "$type"
  # The field is an empty object, which only JSON tells from a missing one.
  found=$(queued describe "$name" --format=json)
  if [[ $found == *'"spot": {'* ]]; then capacity=--spot; fi
}

show_failure() {
  [[ $state != FAILED ]] || queued describe "$name" '--format=value(state.failedData.error.message)'
}

explain_failure() {
  show_failure >&2
  say "error: $name became $state before it was ready."
  exit 1
}

# gcloud copies to several workers only if an ssh-agent that has keys has gcloud's own.
check_ssh_agent() {
  local key=$HOME/.ssh/google_compute_engine loaded fingerprint
  if $dry_run || ! loaded=$(ssh-add -l 2>/dev/null); then return; fi
  [[ -f $key ]] || refuse "gcloud has no ssh key yet. Run: ssh-keygen -f $key && ssh-add $key"
  fingerprint=$(ssh-keygen -lf "$key" | cut -d ' ' -f 2)
  [[ $loaded == *"$fingerprint"* ]] || refuse "ssh-agent lacks gcloud's key. Run: ssh-add $key"
}

# The ssh options end a connection to a worker that has been preempted.
everywhere() {
  local program=$1
  queued "$@" --node=all --worker=all "--$program-flag=-oConnectTimeout=30" \
    "--$program-flag=-oServerAliveInterval=30" ${connect_flags[@]+"${connect_flags[@]}"}
}

remote_shell() {
  everywhere ssh "$name" "--command=$1" "${@:2}"
}

# gcloud writes a line or more for each worker; show them only after a failure.
quietly() {
  "$@" 2>"$scratch/errors" && return
  cat "$scratch/errors" >&2
  return 1
}

# Run a shell command that prints a line on each worker. gcloud exits 0 when it reaches no slice.
collect_answers() {
  local answers
  answers=$(remote_shell "$1") || return
  [[ -n $answers ]] || { say "No worker of $name answered." && return 1; }
  printf '%s\n' "$answers"
}

worker_command() {
  local missing='The code has not been copied here. Run setup first.'
  printf '[ -f %s ] || { echo %s >&2; exit 1; }; ' "$WORKER" "$missing"
  quote bash "$WORKER" "$@"
}

show_logs() {
  remote_shell "$(worker_command logs "$lines" false)"
}

ask_workers() {
  quietly collect_answers "$(worker_command "$@")"
}

install_on_workers() {
  say "Installing on the workers."
  quietly everywhere scp "$scratch/$WORKER" "$scratch/jaxrl-bundle.tar.gz" "$name:" &&
    ask_workers setup
}

flags_checksum() {
  quote "${train_flags[@]}" | cksum | cut -d ' ' -f 1
}

start_workers() {
  ask_workers start "$(flags_checksum)" "${train_flags[@]}"
}

# A line of "HOST: STATE" for each worker; worker.sh lists the states.
worker_states() {
  quietly collect_answers \
    "if [ -f $WORKER ]; then bash $WORKER status; else echo \"\$(hostname): idle\"; fi"
}
