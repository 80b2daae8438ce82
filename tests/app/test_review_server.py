"""`tiktok3k review` as a process: its token, signals, restarts and failures."""

import json
import re
import signal

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

import tiktok3k
from curation.select.decisions import read_decisions
from tests.app import review_support
from tests.app.review_support import (
    APPROVED,
    KEPT,
    SAVING,
    load_grid,
    press_keys,
    run_server,
    run_server_process,
    send_request,
)
from tests.support import (
    read_clip_rows,
    read_samples,
    wait_until,
)
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.shards.exclusions import Exclusions

browser, page = review_support.browser, review_support.page


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_withdrawal_applies_immediately_and_deletes_samples_at_exit(dataset, stop_signal):
    first_id, second_id, third_id = (clip["clip_id"] for clip in read_clip_rows(dataset, kept=True))
    with run_server_process(dataset, stop_signal=stop_signal) as url:
        with DatasetDirectory.from_path(
            dataset
        ).acquire_write_lock():  # the exclusion must not depend on a selection
            send_request(url, "/api/reject", {"clip_id": first_id, "reason": "under_age"})
            stream = tiktok3k.ClipStream(dataset, frames=1, size=(64, 40))
            assert {stream.get_sample(index)["clip_id"] for index in range(8)} == {second_id}
            _, body = send_request(url, "/api/reject", {"clip_id": second_id, "reason": "no_consent"})
            assert len(Exclusions.from_dataset(DatasetDirectory.from_path(dataset)).withdrawn_sources) == 2
        send_request(url, "/api/undo", json.loads(body))
        assert set(read_samples(dataset)) == {first_id, second_id, third_id}
    assert set(read_samples(dataset)) == {second_id, third_id}
    assert not catalog.is_catalog_stale(DatasetDirectory.from_path(dataset))


def test_page_handles_narrow_viewport_old_catalog_and_server_restart(page, dataset):
    clips_path = dataset / "catalog" / catalog.CLIPS_FILE
    # Release 0.1.0 wrote no `approved` column.
    pq.write_table(pq.read_table(clips_path).drop_columns("approved"), clips_path)
    page.set_viewport_size({"width": 420, "height": 800})
    with run_server_process(dataset) as url:
        badges = load_grid(page, url)
        expect(badges).to_have_text([KEPT, KEPT, "kept · val"])
        expect(page.locator(".card").first).to_be_in_viewport(ratio=1)
        assert page.locator("aside").bounding_box()["height"] < 120
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
        held_requests = []
        page.route("**/media/maps/*", lambda route: held_requests.append(route))
        press_keys(page, "Enter")
        expect(page.locator("#viewport progress")).to_be_visible()
        wait_until(lambda: page.evaluate("true") and held_requests)[0].continue_()
        page.wait_for_function("() => document.querySelector('canvas').width > 1000")  # five panels
        press_keys(page, "m")
        expect(page.locator("#map-mode")).to_have_text("skeleton overlay")
    expect(page.locator("#error")).to_contain_text("not responding")
    with run_server_process(dataset, "--port", re.search(r":(\d+)", url)[1]):
        press_keys(page, "k")
        expect(page.locator("#toasts")).to_contain_text("Not saved. This tab has no valid token")
        expect(page.locator("#error")).to_contain_text("Open the URL that `tiktok3k review` printed")
        expect(badges.first).to_have_text(KEPT)


def test_failed_selection_is_reported_and_applied_after_a_kill(page, ingested_dataset_copy):
    dataset, clip = (
        DatasetDirectory.from_path(ingested_dataset_copy),
        read_clip_rows(ingested_dataset_copy)[0],
    )
    measurements_path = dataset.measurements_directory / f"{clip['source_id']}.safetensors"
    with run_server_process(ingested_dataset_copy, stop_signal=signal.SIGKILL) as url:
        badges = load_grid(page, url)
        moved_path = measurements_path.rename(ingested_dataset_copy / "moved")
        press_keys(page, "k")
        expect(page.locator("#error")).to_contain_text(
            f"could not be updated: {measurements_path} is missing"
        )
        expect(badges.first).to_have_text(SAVING)
    moved_path.rename(measurements_path)
    with run_server(ingested_dataset_copy) as url:
        expect(load_grid(page, url).first).to_have_text(APPROVED)


def test_server_requires_the_token_and_rejects_invalid_requests(ingested_dataset_copy):
    clip_id = read_clip_rows(ingested_dataset_copy)[0]["clip_id"]
    with run_server_process(ingested_dataset_copy) as url:
        paths = ("/", "/api/overview", "/static/main.js", "/?token=wrong")
        assert {send_request(url, path, has_token=False)[0] for path in paths} == {403}
        assert send_request(url, "/api/overview")[0] == 200
        outside_paths = (
            "/media/loop/..%2F..%2Fdataset.json",
            "/static/../server.py",
            "/static/%2e%2e/server.py",
            "/dataset.json",
        )
        assert {send_request(url, path)[0] for path in outside_paths} == {404}
        invalid_requests = (
            *(
                ("keep", {"clip_id": clip_id, "frame_range": frame_range})
                for frame_range in ([9, 3], [0, 120], [0.5, 9], [1])
            ),
            ("keep", {"clip_id": "unknown"}),
            ("keep", []),
            ("reject", {"clip_id": clip_id, "reason": "trimmed"}),
            ("reject", {"clip_id": clip_id, "reason": "proposed"}),
            ("proposals/accept", {"verdict": "trim", "clip_ids": [clip_id]}),
            ("proposals/accept", {"verdict": "keep", "clip_ids": clip_id}),
            ("undo", {"action_id": "unknown"}),
            ("thresholds", {"min_seconds": 21}),
            ("thresholds", {"min_side": None}),
        )
        assert {send_request(url, f"/api/{path}", body)[0] for path, body in invalid_requests} == {400}
        # A dry run in the child process.
        assert json.loads(send_request(url, "/api/effect", query={"min_seconds": 4.75})[1]) == {
            "newly_kept_count": 0,
            "newly_rejected_count": 2,
        }
    assert not read_decisions(DatasetDirectory.from_path(ingested_dataset_copy))
