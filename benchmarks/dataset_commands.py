"""The CPU time of the commands and Python calls that work on a whole annotated dataset, from a cold start.

`python -m benchmarks.scale maintenance` creates a dataset of any size from one clip.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from benchmarks import baselines
from benchmarks.commands import build_baseline_command
from benchmarks.common import build_cli_command, measure_cpu_seconds
from tiktok3k.cli import run_command
from tiktok3k.dataset_reader import DatasetReader

_PYTHON_PROGRAMS = {
    "read_clips()": "tiktok3k.DatasetReader(path).read_clips()",
    "read_arrays()": "tiktok3k.DatasetReader(path).read_arrays(clip_id)",
    "run_command()": "from tiktok3k_app.api import run_command; run_command('status', path)",
    "ClipStream": "tiktok3k.ClipStream(path, max_enlargement=20).get_sample(0)",
    "ClipStream with buckets": "tiktok3k.ClipStream(path, fps=16, buckets='480p', max_enlargement=20, "
    "members=('rgb', 'dwpose', 'caption')).get_sample(0)",
    "ClipStream of a snapshot": "tiktok3k.ClipStream(path, snapshot='s', max_enlargement=20).get_sample(0)",
}


def main(
    dataset: Path,
    second_dataset: Path,
    only: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
) -> None:
    """Print the CPU seconds of each case, which runs on a hard-linked copy of DATASET.

    Args:
        dataset: An annotated dataset.
        second_dataset: A small dataset with the same selection rules, to merge it with.
        only: Run only the cases whose names have these prefixes.
    """
    with tempfile.TemporaryDirectory(dir=dataset.resolve().parent) as name:
        copy = shutil.copytree(dataset, Path(name, "dataset"), copy_function=os.link)
        for case_name, command in _iter_cases(copy, second_dataset.resolve()):
            if not only or case_name.startswith(only):
                print(f"{case_name:28}{measure_cpu_seconds(command, name):8.2f} s", flush=True)


def _iter_cases(dataset: Path, second_dataset: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield names and command lines. Those that change the selection come last."""
    clip = DatasetReader(dataset).read_clips().slice(0, 1).to_pylist()[0]
    clip_id, one_clip = clip["clip_id"], f"--where=clip_id = '{clip['clip_id']}'"
    yield "Baseline: read the catalog", build_baseline_command(baselines.read_catalog, dataset)
    yield "snapshot", build_cli_command("snapshot", dataset, "s")
    for name, program in _PYTHON_PROGRAMS.items():
        setup = "import sys, tiktok3k; _, path, clip_id = sys.argv"
        yield name, [sys.executable, "-c", f"{setup}; {program}", str(dataset), clip_id]
    for name, (command, *flags) in {
        "status": ["status"],
        "report": ["report"],
        "verify": ["verify"],
        "annotate, nothing to do": ["annotate", "--annotator=lite"],
        "annotate --dry-run": ["annotate", "--annotator=lite", "--annotations=second", "--dry-run"],
        "search --like": ["search", f"--like={clip_id}"],
        "search": ["search", "a dancer outdoors"],
        "export release": ["export", "--format=release"],
        "export huggingface": ["export", "--format=huggingface"],
        "export coco, one clip": ["export", "--format=coco", one_clip],
        "merge": ["merge", second_dataset, "--out=merged"],
        "select": ["select"],
        "select --dry-run": ["select", "--min-seconds=10", "--dry-run"],
        "select --tag": ["select", "--tag=outfit=dress,suit"],
        "select --where": ["select", "--where=quality >= 0"],
        "select --balance": ["select", "--target=3000", "--balance", "genre", "setting"],
        "remove": ["remove", "--source", clip["source_id"], "--yes"],
    }.items():
        yield name, build_cli_command(command, dataset, *flags)


if __name__ == "__main__":
    run_command("python -m benchmarks.dataset_commands", main)
