"""Servers, browser fixtures and dataset edits for the tests of the review page.

Editing the measurements of a synthetic video gives a model's false verdict, or a duplicate source, without
another ingest.
"""

import json
import re
import secrets
import shutil
import signal
import subprocess
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock
from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

from curation.measure.measurements import SourceMeasurements
from curation.select.catalog_writer import write_catalog
from curation.select.rules import REASONS, REVIEW_REASONS, SelectionRules
from tests.support import (
    SYNTHETIC_RULES,
    TIKTOK3K,
)
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k_app.review import selection_worker
from tiktok3k_app.review.server import create_app
from tiktok3k_app.review.session import ReviewSession

expect.set_options(timeout=30_000)

KEPT, APPROVED, SAVING = "kept · train", "✓ kept by you", "saving…"
UNDER_AGE, NO_CONSENT, POOR_IMAGE, TRIMMED = (
    f"✕ {REVIEW_REASONS[reason]}" for reason in ("under_age", "no_consent", "poor_picture", "trimmed")
)
TOO_SHORT = REASONS["too_short"]
DUPLICATE_ID = "d" * 16
DETECTION_TIME_COLUMN, SECONDARY_PERSON_SCORE_COLUMN = 0, 6


def reset_signal_handlers():
    """Under `nohup` or in a background job, the server would inherit ignored signals."""
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)


@contextmanager
def run_server_process(directory, *flags, stop_signal=signal.SIGTERM):
    """Yield the URL that `tiktok3k review` prints."""
    with subprocess.Popen(
        [*TIKTOK3K, "review", directory, *flags],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=reset_signal_handlers,
    ) as server:
        try:
            yield re.search(r"http\S+", server.stdout.readline())[0]
        finally:
            server.send_signal(stop_signal)
            if stop_signal == signal.SIGHUP:  # as when a terminal closes
                server.stdout.close()
                server.send_signal(stop_signal)
            server.wait(60)


class InProcessWorker(selection_worker.SelectionWorker):
    """Selects on the calling thread. The tests that use `run_server_process` cover the child process."""

    def _send_request(self, request):
        return selection_worker._handle_request(self._dataset, **request)


@contextmanager
def open_session(directory):
    with mock.patch("tiktok3k_app.review.catalog_updater.SelectionWorker", InProcessWorker):
        session = ReviewSession(DatasetDirectory.from_path(directory))
    try:
        yield session
    finally:
        session.close()


@contextmanager
def run_server(directory, port=0):
    """Yield the page's URL. The server runs in this process, which saves the time of its imports."""
    with open_session(directory) as session:
        session.start_threads()
        token = secrets.token_hex()
        with make_server("127.0.0.1", port, create_app(session, token), threaded=True) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.port}/?token={token}"
            finally:
                server.shutdown()


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog.message))
    yield page
    page.close()
    assert not errors


def load_grid(page, url, filters=""):
    """Return the locator of the cards' badges."""
    page.goto(f"{url}#sort=source{filters}")
    page.locator(".card.current").wait_for()
    return page.locator(".card .badge")


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def send_request(url, path, body=None, has_token=True, query=None):
    """Return the HTTP status and the response body."""
    base_url, token = url.split("/?")
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(
        base_url + path + f"?{token}&{urlencode(query or {})}" * has_token,
        data,
        {"Content-Type": "application/json"},
    )
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def rewrite_catalog(directory, sources, **rules):
    dataset = DatasetDirectory.from_path(directory)
    (dataset.catalog_directory / "cache.parquet").unlink()
    write_catalog(dataset, sources, SelectionRules(**SYNTHETIC_RULES | rules))


def add_duplicate_source(directory, sources, original_index, **changes):
    """Append to `sources` a source with the measurements of `sources[original_index]`."""
    dataset, original = DatasetDirectory.from_path(directory), sources[original_index]
    SourceMeasurements.from_file(dataset, original["source_id"]).write_file(dataset, DUPLICATE_ID)
    sources.append({**original, "source_id": DUPLICATE_ID, "creator": "reposter", "split": None, **changes})


def inject_verdict(directory, source, verdict, start_frame, end_frame):
    """Edit the measurements of `source`, so that selection gives `verdict` to about these frames."""
    dataset = DatasetDirectory.from_path(directory)
    measurements = SourceMeasurements.from_file(dataset, source["source_id"])
    arrays = {name: array.copy() for name, array in vars(measurements).items()}
    start_s, end_s = measurements.times[[start_frame, end_frame]]
    pose_mask, detection_mask = (
        (start_s <= times) & (times < end_s)
        for times in (measurements.pose_times, measurements.detections[:, DETECTION_TIME_COLUMN])
    )
    if verdict == "transition":
        [[_, last_frame, *geometry]] = measurements.shots
        arrays["shots"] = np.array([[0, start_frame, *geometry], [end_frame, last_frame, *geometry]])
        arrays["transitions"] = np.array([[start_frame, end_frame]])
    elif verdict == "no_person":
        arrays["keypoints"][pose_mask] = arrays["detections"][detection_mask, DETECTION_TIME_COLUMN + 1 :] = 0
    elif verdict == "second_person":
        arrays["detections"][detection_mask, SECONDARY_PERSON_SCORE_COLUMN] = 0.99
    elif verdict == "not_dancing":
        arrays["keypoints"][pose_mask] = arrays["keypoints"][pose_mask][0]
    else:
        arrays["repeated" if verdict == "frozen" else verdict][start_frame:end_frame] = True
    replace(measurements, **arrays).write_file(dataset, source["source_id"])
