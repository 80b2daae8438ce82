"""Plans the missing annotations, and runs them locally or on Slurm."""
