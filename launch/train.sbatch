{% extends "job.sbatch" %}
{% block work %}
set +e
# Training saves and stops shortly before this time. Slurm before 23.02 does not set it.
export SLURM_JOB_END_TIME=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue --noheader --job "$SLURM_JOB_ID" --format %e)}
export HF_HUB_OFFLINE=1
checkpoints() { ls {{ checkpoints | quote }} 2>/dev/null; }
before=$(checkpoints)

# The ranks hear these too. This script must outlive them.
trap : TERM USR1
srun --kill-on-bad-exit=1 --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK" {{ commands[0] | join_quoted }}
status=$?

# Worth another try: a stop, a lost rank, or a kill.
(( status == {{ stopped }} || status == {{ lost }} || status > 128 )) || exit $status
# But not for ever. This file has a line for each try in a row that saved nothing.
fruitless={{ fruitless | quote }}
if [[ $(checkpoints) == "$before" ]]; then date >>"$fruitless"; else : >"$fruitless"; fi
(( $(wc -l <"$fruitless") <= 3 )) || exit $status
# A job that its owner has cancelled is not running, out of time or pre-empted.
if scontrol show job "$SLURM_JOB_ID" | grep -Eq '^ *JobState=(RUNNING|\w+ Reason=TimeLimit)|PreemptTime=[0-9]'; then
    echo "Requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
{% endblock %}
