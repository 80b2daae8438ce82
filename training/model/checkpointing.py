"""Gradient checkpointing that recomputes only the activations that do not fit in GPU memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint


class ActivationBudget:
    """Blocks keep activations until a forward pass has allocated `budget_bytes`. Later blocks recompute."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._limit_bytes = 0

    def reset_baseline(self) -> None:
        """Restart the budget from the current allocation. Call it at the start of each forward pass."""
        if self._budget_bytes > 0:
            self._limit_bytes = torch.cuda.memory_allocated() + self._budget_bytes

    def run_block(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a block's `forward`, with checkpointing if the budget is exhausted."""
        is_within_budget = self._budget_bytes > 0 and torch.cuda.memory_allocated() < self._limit_bytes
        if is_within_budget or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
