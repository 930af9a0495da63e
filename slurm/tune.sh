#!/bin/bash
# sbatch [RESOURCE FLAGS] slurm/tune.sh [SEARCH] [KEY=VALUE ...]
#
# Runs a search on a private Ray cluster of all the job's nodes, CPUs and GPUs. Before the time limit the
# trials save and the job requeues itself. Flags given to sbatch take precedence over the lines below.
# In a job array, %a in an argument becomes the task's index.
#
#SBATCH --job-name=conceptry-search
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ -z ${SLURM_JOB_ID:-} ]]; then
  echo "Submit this script with sbatch, or run \`conceptry search\` on this machine." >&2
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

# A signal must not end this shell while the trials save.
out_of_time='' terminated='' search=''
trap 'out_of_time=1; kill -USR1 "$search" 2>/dev/null || true' USR1
trap 'terminated=1' TERM

# sbatch runs a copy of this file, so only SLURM knows where the original lies.
script=$(scontrol show job "$job" | sed -n 's/^ *Command=\(.*\)\/tune\.sh\( .*\)\?$/\1/p' | head -n 1)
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

# Ray shares out each node's whole allocation, however sbatch cut it into tasks.
unset RANK WORLD_SIZE SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
export PYTHONUNBUFFERED=1

status=75
if [[ -z $out_of_time$terminated ]]; then
  "$python" -P -m conceptry search "$@" search.address=slurm &
  search=$!
  # A trapped signal cuts `wait` short.
  while kill -0 "$search" 2>/dev/null; do wait "$search" || true; done
  status=0
  wait "$search" || status=$?
fi

# After SIGTERM, SLURM itself requeues a preempted job, and a cancelled one must stay cancelled.
if [[ -z $terminated && ($status -eq 75 || (-n $out_of_time && $status -gt 128)) ]]; then
  echo "Requeueing job $job." >&2
  scontrol requeue "$job"
fi
exit "$status"
