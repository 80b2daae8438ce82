"""Comparisons of optimized networks with their references, on the CPU and on a GPU if there is one."""

import pytest
import torch

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CPU = torch.device("cpu")


def compute_relative_error(actual, expected):
    """Return the L2 norm of the difference, divided by that of `expected`."""
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


@torch.no_grad()
def perturb_parameters(module):
    """Add noise to norms, biases and mix factors: constant initial values would hide an omitted one."""
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    return module
