"""Generated media, servers and commands for the tests."""

import functools
import http.server
import io
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import psutil
import pytest

from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.options import format_flags
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.video.geometry import Size
from tiktok3k.video.writer import VideoWriter

FPS = 24
SIZE = Size(360, 640)
TIKTOK3K = [sys.executable, "-m", "tiktok3k_app"]
SYNTHETIC_RULES = {"min_dance_score": 0, "min_real_score": 0}
"""The default rules reject the synthetic dancers, which are not real people."""
SYNTHETIC_FLAGS = format_flags(SYNTHETIC_RULES)


def skip_without_programs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {', '.join(programs)}")


def create_solo_scene(seed, background_seed=None, size=SIZE, **dancer):
    return SyntheticScene(
        seed if background_seed is None else background_seed, [SyntheticDancer(seed, **dancer)], size
    )


@functools.cache
def render_dance_frames(seed, seconds=5, background_seed=None):
    return list(create_solo_scene(seed, background_seed).iter_frames(seconds, FPS))


def write_video(path, frames, fps=FPS):
    with VideoWriter(path, fps) as video:
        for frame in frames:
            video.write_frame(frame)
    return path


def count_frames(video):
    """Count the frames in the bytes of an MP4 file."""
    with av.open(io.BytesIO(video)) as container:
        return len(container.streams.video[0].index_entries)


def run_ffmpeg(*arguments):
    """Strings are split into words, and the last argument is the file to write."""
    words = [w for part in arguments for w in (part.split() if isinstance(part, str) else [str(part)])]
    subprocess.run(["ffmpeg", "-v", "error", "-y", *words], check=True, stdin=subprocess.DEVNULL)
    return arguments[-1]


def run_cli(*arguments, expected_status=0, command_prefix=(), **options):
    """Run a `tiktok3k` command, check its exit status, and return its stdout and stderr."""
    process = subprocess.run(
        [*command_prefix, *TIKTOK3K, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=280,
        **options,
    )
    output = process.stdout + process.stderr
    assert process.returncode == expected_status, output
    assert "Traceback" not in output, output
    return output


def wait_until(condition, timeout_s=240, interval_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval_s)
    return result


def kill_when(condition, *arguments):
    """Start a `tiktok3k` command, and kill its process tree once `condition` holds."""
    process = psutil.Popen([*TIKTOK3K, *map(str, arguments)], stdout=subprocess.DEVNULL)
    wait_until(lambda: condition() or process.poll() is not None)
    assert process.poll() is None, "it ended before it could be killed"
    kill_tree(process)


def kill_tree(process):
    processes = [process, *process.children(recursive=True)]
    for member in processes:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def read_clip_rows(directory, kept=None):
    rows = catalog.read_clips(DatasetDirectory.from_path(directory)).to_pylist()
    return [row for row in rows if kept in (None, row["kept"])]


def read_source_rows(directory):
    return catalog.read_sources(DatasetDirectory.from_path(directory)).to_pylist()


def read_samples(directory):
    import webdataset

    shards = sorted(map(str, Path(directory, "shards").glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=False)
    return {s["__key__"]: {k: v for k, v in s.items() if not k.startswith("__")} for s in samples}


def compute_psnr(first, second):
    return 10 * np.log10(255**2 / np.mean((first.astype(np.float32) - second) ** 2))


class Handler(http.server.SimpleHTTPRequestHandler):
    """Serves byte ranges. `server.answers` holds, by path, the error statuses to send first."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.path, dict(self.headers)))
        if self.server.answers.get(path):
            return self.send_error(self.server.answers[path].pop(0))
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        file = self.translate_path(path)
        if not ((byte_range or self.server.max_response_bytes) and os.path.isfile(file)):  # noqa: PTH113
            return super().do_GET()
        data = Path(file).read_bytes()
        start, last = byte_range.groups() if byte_range else (0, "")
        part = data[int(start) : int(last or len(data)) + 1]
        self.server.range_bytes += len(part)
        self.send_response(206 if byte_range else 200)
        self.send_header("Content-Length", str(len(part)))
        self.send_header("Content-Range", f"bytes {start}-{int(start) + len(part) - 1}/{len(data)}")
        self.end_headers()
        return self.wfile.write(part[: self.server.max_response_bytes])

    def log_message(self, *_):
        pass


@contextmanager
def serve_directory(directory):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=directory)
    ) as server:
        server.requests, server.answers, server.range_bytes = [], {}, 0
        server.max_response_bytes = None  # the connection drops after this many
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
