"""Distributes per-video and per-clip work over processes and machines, with Ray and Slurm."""
