#!/bin/bash
{% for option in options %}
#SBATCH {{ option }}
{% endfor %}
set -e
cd {{ folder | quote }}
{% for line in setup %}
{{ line }}
{% endfor %}
{% block work %}
{% for command in commands %}
{{ command | join_quoted }}{{ ' --part "$SLURM_ARRAY_TASK_ID/%d"' % parts if parts else '' }}
{% endfor %}
{% endblock %}
