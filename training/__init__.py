"""Fine-tuning of Stable Video Diffusion for pose-driven image animation, with inference and evaluation."""
