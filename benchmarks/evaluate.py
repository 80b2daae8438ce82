"""Compares the CPU time of `tiktok3k evaluate`, without its learned metrics, with that of only decoding.

python -m benchmarks.evaluate GENERATED_DIRECTORY REAL_DIRECTORY
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import build_cli_command, report_metric
from tiktok3k.cli import run_command

MAX_RATIO = 3
_DECODE_PROGRAM = """import av, pathlib, sys
for path in [path for name in sys.argv[1:] for path in pathlib.Path(name).glob("*.mp4")]:
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in container.decode(video=0): pass"""


def main(generated_directory: Path, real_directory: Path) -> None:
    """Print the CPU seconds of both programs, including start-up, and their ratio.

    Args:
        generated_directory: MP4 files.
        real_directory: MP4 files with the same names and frame counts. It may be the same directory.
    """
    directories = [str(generated_directory), str(real_directory)]
    decode_s = _measure_cpu_seconds([sys.executable, "-c", _DECODE_PROGRAM, *directories])
    with tempfile.TemporaryDirectory() as name:  # an empty --weights directory disables the learned metrics
        command = build_cli_command("evaluate", *directories, "--out", name, "--weights", name)
        evaluate_s, rerun_s = _measure_cpu_seconds(command), _measure_cpu_seconds(command)
    report_metric("Decoding", decode_s, unit=" CPU-s")
    report_metric("evaluate", evaluate_s, unit=" CPU-s")
    report_metric("evaluate again, with stored results", rerun_s, unit=" CPU-s")
    report_metric("evaluate over decoding", evaluate_s / decode_s, max_value=MAX_RATIO)


def _measure_cpu_seconds(command: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    run_command("python -m benchmarks.evaluate", main)
