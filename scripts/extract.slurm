#!/usr/bin/env bash
# A template: extract-features on SLURM, as prepare, an array of parts, and finish.
#
#   scripts/extract.slurm SOURCE STORE [extract-features options]
#
# Run it with bash on a login node, with the environment active. Copy it and edit the settings
# below, or set them in the environment. After any failure, run it again: finished work is kept.
set -euo pipefail

PARTS=${PARTS:-32}
WORKER=${WORKER:-"--gpus=1 --cpus-per-task=16 --mem=32G --time=12:00:00"}
FINISHER=${FINISHER:-"--cpus-per-task=1 --mem=8G --time=01:00:00"}

# Inside a job, sbatch runs this same file with the step's name first. The user's arguments are
# handed on as they are, so no shell ever reads them as code.
case "${1:-}" in
    --step=prepare) HF_HUB_OFFLINE=1 exec extract-features "${@:2}" --prepare ;;
    --step=part) exec extract-features "${@:3}" --part "$SLURM_ARRAY_TASK_ID/$2" ;;
    --step=finish) exec extract-features "${@:2}" --finish ;;
esac

if [ $# -lt 2 ]; then
    echo "Usage: $0 SOURCE STORE [extract-features options]" >&2
    exit 2
fi

# Compute nodes are often offline, so the weights come into the shared hub cache from here.
extract-features "$@" --fetch

resumed=() # Only the first step may discard anything.
for argument in "$@"; do
    [ "$argument" = --replace ] || resumed+=("$argument")
done

read -ra worker <<<"$WORKER"
read -ra finisher <<<"$FINISHER"
submit() { sbatch --parsable --kill-on-invalid-dep=yes "$@" | cut -d';' -f1; }

prepare=$(submit --job-name=extract-prepare "${worker[@]}" "$0" --step=prepare "$@")
parts=$(submit --job-name=extract-part "${worker[@]}" --array="1-$PARTS" --requeue \
    --dependency="afterok:$prepare" "$0" --step=part "$PARTS" "${resumed[@]}")
# It runs after failed parts too, and then names the shards that are missing.
finish=$(submit --job-name=extract-finish "${finisher[@]}" \
    --dependency="afterany:$parts" "$0" --step=finish "${resumed[@]}")
echo "Submitted prepare $prepare, parts $parts and finish $finish."
