"""Selects the device, dtype and compilation of all models."""

import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any, Literal, Self, get_args

import torch
from platformdirs import user_cache_path

logger = logging.getLogger(__name__)

Precision = Literal["float8", "bfloat16", "float16", "float32"]

_PRECISIONS: tuple[Precision, ...] = get_args(Precision)
"""From the least accurate to the most."""
_AMPERE_CAPABILITY = (8, 0)
"""The first CUDA compute capability with bfloat16, and the oldest that Triton supports."""
_ADA_CAPABILITY = (8, 9)
"""The first CUDA compute capability with FP8 matrix multiplication."""
_RECOMPILE_LIMIT = 128
"""Input shapes per compiled function. Stable Video Diffusion's blocks exceed torch's default of 8."""


@dataclass(frozen=True)
class Runtime:
    """The device, dtype and compilation setting of a model."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    """The dtype of matrix multiplications and convolutions."""
    compiled: bool = False

    @classmethod
    def select_for_inference(cls, device: str | torch.device | None = None, compile: bool = False) -> Self:
        """Select the fastest dtype with hardware support. `device` defaults to a GPU if there is one."""
        device = select_device() if device is None else torch.device(device)
        if device.type != "cuda":
            # Emulated bfloat16 is several times slower than float32.
            has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
            return cls(device, torch.bfloat16 if has_bfloat16 else torch.float32)
        if torch.cuda.get_device_capability(device) < _AMPERE_CAPABILITY:
            return cls(device, torch.float16)
        return cls(device, torch.bfloat16, compile and _has_c_compiler())

    @classmethod
    def select_for_diffusion(
        cls, device: str | torch.device | None = None, compile: bool = False, training: bool = False
    ) -> Self:
        """Like `select_for_inference`, but float32 on a CPU, and where float16 gradients would underflow."""
        runtime = cls.select_for_inference(device, compile)
        if runtime.device.type != "cuda" or (training and runtime.dtype == torch.float16):
            return cls(runtime.device)
        return runtime

    @property
    def vae_dtype(self) -> torch.dtype:
        """The VAE's dtype. On a GPU float16 is as fast as bfloat16, with a third of the latent error."""
        return torch.float16 if self.device.type == "cuda" else self.dtype

    def list_reduced_precisions(self, lowest: Precision = "float8") -> list[Precision]:
        """List the precisions from `lowest` to below float32 that the device accelerates."""
        is_cuda = self.device.type == "cuda"
        is_supported = {
            # Without compilation, quantizing the activations costs more than FP8 saves.
            "float8": is_cuda
            and self.compiled
            and torch.cuda.get_device_capability(self.device) >= _ADA_CAPABILITY,
            "bfloat16": self.dtype == torch.bfloat16,
            "float16": is_cuda,
        }
        return [name for name in _PRECISIONS[_PRECISIONS.index(lowest) :] if is_supported.get(name)]

    def enable_autocast(self) -> torch.autocast:
        """Return a context that casts to `dtype`, without keeping a cast copy of every weight."""
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    def compile_function[Function: Callable[..., Any]](self, function: Function) -> Function:
        """Return `function`, compiled if `compiled` is set. A graph break is an error."""
        return _compile_function(function) if self.compiled else function

    def get_memory_limit(self) -> int:
        """Return the bytes of GPU memory that this process may hold in total, or 0 on a CPU."""
        if self.device.type != "cuda":
            return 0
        index = self.device.index
        free_bytes, total_bytes = torch.cuda.mem_get_info(index)
        quota_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(index))
        return min(free_bytes + torch.cuda.memory_reserved(index), quota_bytes)


def select_device() -> torch.device:
    """Return the current GPU, or the CPU if there is none."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@cache
def _compile_function(function: Callable[..., Any]) -> Any:
    # Torch's default cache is on each node's own disk, where every Slurm array task would recompile.
    if "torchinductor_" in os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(user_cache_path("tiktok3k") / "compiled")
    compiled = torch.compile(function, fullgraph=True, dynamic=False)

    @wraps(function)
    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        # Dynamo's settings are per thread, and inference and backward passes have threads of their own.
        with torch._dynamo.config.patch(recompile_limit=_RECOMPILE_LIMIT):
            return compiled(*args, **kwargs)

    return call_compiled


@cache
def _has_c_compiler() -> bool:
    has_compiler = bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
    if not has_compiler:
        logger.warning("torch.compile needs gcc or clang, and PATH has neither; running uncompiled")
    return has_compiler
