#!/usr/bin/env bash
# Run a recipe from a small SLURM job, which submits the workers as jobs of their own:
#     sbatch run.sbatch RECIPE.toml --on slurm.toml
# If this job is preempted or runs out of time, submit it again: it resumes.
#SBATCH --job-name=armillary-driver
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --output=armillary-%j.log
#SBATCH --open-mode=append

# With exec, SLURM's SIGTERM reaches Armillary, which then cancels its workers.
exec "${ARMILLARY:-armillary}" run "$@"
