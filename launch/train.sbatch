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
srun --kill-on-bad-exit=1 --cpus-per-task={{ cores }} {{ commands[0] | join_quoted }}
status=$?

# Worth another try: a stop, a lost rank, or a kill. But not for ever, if the tries save nothing.
(( status == {{ stopped }} || status == {{ lost }} || status > 128 )) || exit $status
[[ $(checkpoints) != "$before" ]] || (( ${SLURM_RESTART_COUNT:-0} < 3 )) || exit $status
# A job that its owner has cancelled is neither running nor pre-empted.
if scontrol show job "$SLURM_JOB_ID" | grep -Eq '^ *(JobState=(RUNNING|TIMEOUT|PREEMPTED)|.*PreemptTime=[0-9])'; then
    echo "Requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
{% endblock %}
