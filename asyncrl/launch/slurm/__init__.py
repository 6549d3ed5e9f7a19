"""This package runs under Slurm: it writes a job's script, handles the job, and runs its tasks."""
