"""Running under Slurm: the script, the commands that handle its job, and the tasks in it."""
