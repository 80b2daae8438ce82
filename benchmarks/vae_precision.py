"""The error of the half-precision VAE encoder, with real weights on real frames.

`stabilityai/sd-vae-ft-mse` has the encoder architecture of SVD's VAE, and is not gated.
"""

from copy import deepcopy
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch.overrides import TorchFunctionMode

from benchmarks.common import report_metric
from tiktok3k.cli import run_command
from tiktok3k.models.runtime import Runtime, select_device
from tiktok3k.video.reader import VideoReader
from training.model.blocks import optimize_blocks
from training.model.components import normalize_pixels


class _AccumulateInFloat32(TorchFunctionMode):
    """Computes in float32 and rounds to the input dtype, as tensor cores do.

    A CPU's native half-precision kernels are slow.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (F.conv2d, F.linear, F.scaled_dot_product_attention) or args[0].is_cuda:
            return function(*args, **(kwargs or {}))
        float_args = (arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args)
        return function(*float_args, **(kwargs or {})).to(args[0].dtype)


@torch.no_grad()
def main(*videos: Path, long_side: int = 1024) -> None:
    """Encode the frame at 1 s of each of VIDEOS in float32, float16 and bfloat16."""
    device = select_device()
    reference = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").to(device)
    candidates = {
        dtype: torch.nn.Module.to(deepcopy(reference), dtype) for dtype in (torch.float16, torch.bfloat16)
    }
    errors = {dtype: [] for dtype in candidates}
    magnitudes = []
    for module in reference.encoder.modules():
        module.register_forward_hook(lambda _, __, output: magnitudes.append(output.abs().max().item()))
    for vae in candidates.values():
        optimize_blocks(vae.encoder, Runtime(device))
    for path in videos:
        with VideoReader(path) as reader:
            frame = next(reader.iter_frames(1))
            rgb = frame.to_rgb(frame.size.scale_by(long_side / max(frame.size)))
        image = normalize_pixels(torch.tensor(rgb, device=device).permute(2, 0, 1)[None])
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = reference.encode(image).latent_dist.mean
        for dtype, vae in candidates.items():
            with _AccumulateInFloat32():
                actual = vae.encode(image.to(dtype)).latent_dist.mean.float()
            errors[dtype].append(100 * ((actual - expected).norm() / expected.norm()).item())
        print(path.name, {str(dtype): f"{values[-1]:.3f}%" for dtype, values in errors.items()}, flush=True)
    for dtype, values in errors.items():
        report_metric(
            f"Mean relative latent error in {dtype} (worst {max(values):.3f}%)",
            sum(values) / len(values),
            unit="%",
        )
    report_metric("Maximum activation (the float16 limit is 65,504)", max(magnitudes))


if __name__ == "__main__":
    run_command("python -m benchmarks.vae_precision", main)
