"""The options of video generation.

A long video is denoised in overlapping context windows, each as long as a training sample.
"""

from dataclasses import dataclass

from tiktok3k.options import group_options, require_in_range

MAX_DURATION_S = 600
"""The longest video that can be generated."""


@group_options("Sampling")
@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """The options of the denoising loop."""

    sampling_steps: int = 25
    """The number of denoising steps."""
    guidance: float = 2.0
    """The classifier-free guidance scale. 1 uses the conditional prediction alone."""
    overlap: int = 2
    """The number of frames that adjacent context windows share."""
    seed: int = 0
    """The random seed of generation."""

    def __post_init__(self) -> None:
        require_in_range(1, sampling_steps=self.sampling_steps)
        require_in_range(0, guidance=self.guidance, overlap=self.overlap, seed=self.seed)
