# /// script
# dependencies = ["py-rattler>=0.30"]
# ///
"""Creates an environment with Python and conda-forge's CPU build of PyTorch, for `make demo`.

PyPI's torch for Linux links against 3 GB of CUDA libraries, and cannot be imported without them.

Usage: uv run scripts/install_cpu_torch.py DIRECTORY PYTHON_VERSION
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def create_environment(directory: str, python_version: str) -> None:
    """Install Python `python_version`, such as "3.14", and the latest torch for it into `directory`."""
    specs = [
        f"python {python_version}.* *_cp{python_version.replace('.', '')}",  # not the free-threaded build
        "pytorch * cpu_generic*",  # with OpenBLAS, which is smaller than MKL
        "torchvision * cpu*",
    ]
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, directory)


if __name__ == "__main__":
    asyncio.run(create_environment(*sys.argv[1:]))
