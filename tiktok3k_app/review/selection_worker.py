"""Runs clip filtering (a selection) in a child process, so that it does not hold the server's GIL.

The protocol is one JSON line per request on stdin, and one per response on stdout. The child exits at the end
of stdin, so it does not outlive a killed server. Unlike `tiktok3k select`, it deletes no annotations. A
selection applies the filter rules and the reviewer's decisions to the catalog, the dataset's table of clips.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from curation.catalog_builder import merge_with_stored_rules, reselect_clips
from curation.select.rules import ResetOptions, SelectionRules
from curation.select.selection import select_clips
from curation.select.splits import read_splits
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError, require

_NICENESS = 10
"""On a machine with few cores, the browser and the server take priority over a selection."""


class SelectionWorker:
    """The server's handle on the child process. It is not thread-safe."""

    def __init__(self, dataset: DatasetDirectory) -> None:
        self._dataset = dataset
        self._process: subprocess.Popen[str] | None = None

    def reselect_clips(self, thresholds: Mapping[str, float]) -> None:
        """Write the catalog again, with the stored rules except for `thresholds`."""
        self._send_request({"thresholds": thresholds, "dry_run": False})

    def compute_kept_ids(self, thresholds: Mapping[str, float]) -> frozenset[str]:
        """Return the ids of the clips that `reselect_clips(thresholds)` would keep."""
        return frozenset(self._send_request({"thresholds": thresholds, "dry_run": True})["kept_ids"])

    def close(self) -> None:
        """Close the child's stdin, and wait for it to exit."""
        if self._process:
            with suppress(BrokenPipeError):
                self._process.communicate()
            self._process = None

    def _send_request(self, request: dict[str, Any]) -> dict[str, Any]:
        if not self._process or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tiktok3k_app.review.selection_worker", str(self._dataset.root)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                process_group=0,  # Ctrl-C and SIGHUP must not interrupt the last selection
            )
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise Tiktok3kError(f"the selection process exited with status {self._process.wait()}")
        response = json.loads(line)
        require("error" not in response, response.get("error", ""))
        return response


def _handle_request(dataset: DatasetDirectory, thresholds: dict[str, Any], dry_run: bool) -> dict[str, Any]:
    if not dry_run:
        reselect_clips(dataset, SelectionRules(**thresholds))
        return {}
    rules = merge_with_stored_rules(dataset, SelectionRules(**thresholds), ResetOptions())
    with dataset.acquire_write_lock():  # `select_clips` writes a cache file
        clips, _ = select_clips(
            dataset, catalog.read_sources(dataset).to_pylist(), read_splits(dataset), rules
        )
    return {"kept_ids": [clip["clip_id"] for clip in clips if not clip["reasons"]]}


def _serve_requests(dataset: DatasetDirectory) -> None:
    for line in sys.stdin:
        try:
            response = _handle_request(dataset, **json.loads(line))
        except (Tiktok3kError, OSError) as error:
            response = {"error": str(error)}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    os.nice(_NICENESS)
    with suppress(BrokenPipeError):  # the server was killed
        _serve_requests(DatasetDirectory(Path(sys.argv[1])))
