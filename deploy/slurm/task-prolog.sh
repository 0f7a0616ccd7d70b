#!/bin/sh
# A Slurm TaskProlog that switches the nccl-exporter probe on. Slurm applies what it prints to the task.
# A prolog that fails kills its task, so this one runs no other program and always succeeds.
probe=${NCCL_EXPORTER_PROBE_PATH:-/opt/nccl-exporter/probe}
newline='
'
if [ "${NCCL_EXPORTER_PROBE:-1}" != 0 ] && [ -r "$probe/sitecustomize.py" ]; then
    case ":${PYTHONPATH:-}:" in
    *":$probe:"*) ;;    # srun inside sbatch: it is there already
    *"$newline"*) ;;    # Slurm reads line by line, and would cut the job's own path short
    *) printf 'export PYTHONPATH=%s\n' "$probe${PYTHONPATH:+:$PYTHONPATH}" ;;
    esac
fi
exit 0
