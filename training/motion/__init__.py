"""Text-to-motion: generates keypoint sequences from a prompt."""
