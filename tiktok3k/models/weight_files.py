"""Reads the weight formats that torch cannot load safely, without executing code from the file."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_ALLOWED_GLOBALS = {
    "collections.OrderedDict",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch.nn.parameter.Parameter",
    "torch.FloatTensor",
}
_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
}


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors and plain containers, and rejects every other class and function."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not a tensor")
        return super().find_class(module, name)


class _ModuleState:
    """Replaces any module class of a TorchScript archive, and only holds its attributes."""


class _TorchScriptUnpickler(_TensorUnpickler):
    def __init__(self, root: zipfile.Path) -> None:
        super().__init__((root / "data.pkl").open("rb"))
        self._root = root

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":
            return _ModuleState
        if name == "_rebuild_tensor_v2":
            return lambda data, offset, shape, strides, *_: data.as_strided(shape, strides, offset)
        return _STORAGE_DTYPES.get(name) or super().find_class(module, name)

    def persistent_load(self, storage_id: Any) -> Tensor:
        _, dtype, key, *_ = storage_id
        return torch.frombuffer(bytearray((self._root / "data" / key).read_bytes()), dtype=dtype)


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a file from `torch.save`, also in the format before torch 1.6, which `weights_only` rejects."""
    if zipfile.is_zipfile(path):
        return torch.load(path, "cpu", weights_only=True)
    pickle_module = SimpleNamespace(
        __name__="restricted_pickle",
        Unpickler=_TensorUnpickler,
        load=lambda file, **options: _TensorUnpickler(file, **options).load(),
    )
    return torch.load(path, "cpu", pickle_module, weights_only=False)


def read_torchscript(path: Path) -> tuple[dict[str, Tensor], str]:
    """Return the state dict of the TorchScript module in `path`, and the text of its traced source code."""
    with zipfile.ZipFile(path) as archive:
        root = zipfile.Path(archive, archive.namelist()[0].partition("/")[0] + "/")
        state_dict = dict(_iter_tensors(_TorchScriptUnpickler(root).load(), ""))
        source_code = "".join(
            archive.read(name).decode() for name in archive.namelist() if name.endswith(".py")
        )
    return state_dict, source_code


def _iter_tensors(module: _ModuleState, prefix: str) -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(module).items():
        if isinstance(value, _ModuleState):
            yield from _iter_tensors(value, f"{prefix}{name}.")
        elif isinstance(value, Tensor):
            yield prefix + name, value
