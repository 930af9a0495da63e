#!/bin/bash
# sbatch [RESOURCE FLAGS] slurm/train.sh [CONFIG] [KEY=VALUE ...]
#
# Trains with one task for each rank, on the job's GPUs or else its CPUs. Before the time limit it saves
# and requeues itself. Flags given to sbatch take precedence over the lines below.
# In a job array, %a in an argument becomes the task's index.
#
#SBATCH --job-name=conceptry
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ -z ${SLURM_JOB_ID:-} ]]; then
  echo "Submit this script with sbatch, or run \`conceptry train\` on this machine." >&2
  exit 2
fi

# Under --export=NONE, srun would give its tasks no environment, not even what is set below.
export SLURM_EXPORT_ENV=ALL
# One task of an array has the array's own number, and would requeue or signal all the others with it.
job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  words=()
  for word in "$@"; do
    [[ $word == *://* ]] || word=${word//%a/$SLURM_ARRAY_TASK_ID} # in a URL, % starts an escape
    words+=("$word")
  done
  set -- "${words[@]}"
fi

# A signal must not end this shell while the ranks save.
out_of_time='' terminated='' step=''
trap 'out_of_time=1; scancel --signal=USR1 "$job" 2>/dev/null || true' USR1
# A long validation or save may outlast the warning. The job then goes on from its last checkpoint.
trap 'terminated=1; [[ $(squeue -h -j "$job" -t all -o %r) != TimeLimit ]] || scontrol requeue "$job"' TERM

# sbatch runs a copy of this file, so only SLURM knows where the original lies.
script=$(scontrol show job "$job" | sed -n 's/^ *Command=\(.*\)\/train\.sh\( .*\)\?$/\1/p' | head -n 1)
python=${CONCEPTRY_PYTHON:-}
for candidate in "${VIRTUAL_ENV:-}/bin/python" "${script:-${0%/*}}/../.venv/bin/python" .venv/bin/python \
  "$script/../../../../../bin/python" "$(dirname "$(command -v conceptry || true)")/python"; do
  if [[ -z $python && -x $candidate && -x ${candidate%python}conceptry ]]; then
    python=$(cd "$(dirname "$candidate")" && pwd)/python
  fi
done
if [[ -z $python ]]; then
  echo "No environment with conceptry was found. Run \`make install\`, or set CONCEPTRY_PYTHON." >&2
  exit 2
fi

if [[ $# -eq 0 || ($1 == *=* && ! -f $1) ]]; then
  set -- digits-eecbm "$@"
fi

# With no task count from sbatch, each GPU gets a rank.
layout=() gpus=${SLURM_GPUS_ON_NODE:-0}
if [[ -z ${SLURM_NTASKS:-}${SLURM_NTASKS_PER_NODE:-} && $gpus -ge 1 ]]; then
  asked=${SLURM_GPUS:-} # by --gpus=[TYPE:]COUNT, which SLURM may spread unevenly
  if [[ -n $asked && ${asked##*:} -ne $((gpus * SLURM_JOB_NUM_NODES)) ]]; then
    echo "The job's nodes have unequal numbers of GPUs. Ask with --gpus-per-node in place of --gpus." >&2
    exit 2
  fi
  if [[ $SLURM_CPUS_ON_NODE -lt $gpus ]]; then
    echo "The job has fewer CPUs than GPUs. Add --ntasks-per-node=$gpus --cpus-per-task=8." >&2
    exit 2
  fi
  layout=(--ntasks-per-node="$gpus" --ntasks=$((gpus * SLURM_JOB_NUM_NODES)))
  export SLURM_CPUS_PER_TASK=$((SLURM_CPUS_ON_NODE / gpus))
fi
# Bound to its task's GPU, a rank cannot open its node's others, as NCCL must. --gpu-bind=none would unbind
# it too, but SLURM 22.05 then drops CUDA_VISIBLE_DEVICES, which keeps it off other jobs' GPUs.
unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_NTASKS_PER_GPU SLURM_GPU_BIND SLURM_TRES_BIND
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
  layout+=(--cpus-per-task="$SLURM_CPUS_PER_TASK") # srun does not inherit it in every version of SLURM
  export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK
else
  echo "The job has no --cpus-per-task, so a node's ranks share its $SLURM_CPUS_ON_NODE CPU(s)." \
    "Beside a GPU, each CPU of a rank but one becomes a loader worker." >&2
  unset OMP_NUM_THREADS
fi
export PYTHONUNBUFFERED=1
unset RANK WORLD_SIZE SLURM_PTY_PORT

# This shell runs on the first node, as rank 0 will, so a port that is free here clashes with no other job.
MASTER_ADDR=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/^ *NodeAddr=\([^ ]*\).*/\1/p')
MASTER_PORT=$("$python" -P -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')
export MASTER_ADDR MASTER_PORT

# One failed rank must end the job, but one that saved and stopped has not failed. srun reports the highest
# status, which is that of the ranks it killed, so each rank prints its own and the first failure counts.
notes=$(mktemp -d)
trap 'rm -rf "$notes"' EXIT
mkfifo "$notes/output"
rank='
  trap : USR1 TERM
  "$@"; status=$?
  [[ $status -eq 0 ]] || echo "Rank $SLURM_PROCID on $SLURMD_NODENAME ended with status $status"
  [[ $status -eq 75 ]] || exit $status'

status=75
if [[ -z $out_of_time$terminated ]]; then
  (trap '' USR1 TERM; exec tee "$notes/printed" <"$notes/output") &
  copier=$!
  srun "${layout[@]}" --kill-on-bad-exit=1 bash -c "$rank" rank "$python" -P -m conceptry train "$@" \
    >"$notes/output" &
  step=$!
  # A trapped signal cuts `wait` short.
  while kill -0 "$copier" 2>/dev/null || kill -0 "$step" 2>/dev/null; do wait "$copier" "$step" || true; done
  status=0
  wait "$step" || status=$?
  first=$(awk '/Rank [0-9]+ on [^ ]+ ended with status [0-9]+$/ && (!s || s == 75) {s = $NF} END {print s}' \
    "$notes/printed")
  [[ $first == 75 && $status -ne 0 ]] || status=${first:-$status}
fi

# After SIGTERM, SLURM itself requeues a preempted job, and a cancelled one must stay cancelled.
if [[ -z $terminated && ($status -eq 75 || (-n $out_of_time && $status -gt 128)) ]]; then
  echo "Requeueing job $job." >&2
  scontrol requeue "$job"
fi
exit "$status"
