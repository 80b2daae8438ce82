"""Keeping, rejecting and withdrawing clips on the review page, checked against the catalog."""

import re
import shutil
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

import tiktok3k
from curation.catalog_builder import reselect_clips
from curation.select.decisions import read_decisions
from curation.select.rules import REASONS, REVIEW_REASONS, SelectionRules
from curation.select.segments import OVERRIDABLE_REASONS
from tests.app import review_support
from tests.app.review_support import (
    APPROVED,
    DUPLICATE_ID,
    KEPT,
    NO_CONSENT,
    POOR_IMAGE,
    SAVING,
    TOO_SHORT,
    UNDER_AGE,
    add_duplicate_source,
    inject_verdict,
    load_grid,
    open_session,
    press_keys,
    rewrite_catalog,
    run_server,
    send_request,
)
from tests.support import (
    FPS,
    read_clip_rows,
    read_samples,
    read_source_rows,
    wait_until,
)
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k_app.api import run_command
from tiktok3k_app.report.command import run_report
from tiktok3k_app.review.keep_blockers import KEEP_BLOCKERS

browser, page = review_support.browser, review_support.page


def run_stage_in_process(dataset, stage, tasks, *_):
    """Replace `run_stage`, so that Ray does not start."""
    worker = stage.create_worker()
    for task in tasks:
        worker(task, lambda *_: None)
    return {}


def test_keyboard_decisions_survive_reload_and_selection(page, ingested_dataset_copy):
    with run_server(ingested_dataset_copy) as url:
        badges = load_grid(page, url)
        expect(badges).to_have_text([KEPT, KEPT, "kept · val"])
        expect(page.locator(".card").first).to_contain_text("=1+1 <img src=x onerror=alert(1)>")
        page.wait_for_function("() => document.querySelector('.card video').currentTime > 0")
        # The lease blocks the selection, but no decision.
        with DatasetDirectory.from_path(ingested_dataset_copy).acquire_write_lock():
            press_keys(page, "4", "k", "2", "u")
            expect(badges).to_have_text([SAVING] * 3)
            wait_until(
                lambda: page.evaluate("() => dispatchEvent(new Event('beforeunload', {cancelable: true}))")
            )
            page.reload()
            expect(badges).to_have_text([SAVING] * 3)
            expect(page.locator("#counts")).to_have_text("3 matching · 3 kept")
        expect(badges).to_have_text([POOR_IMAGE, APPROVED, "kept · val"])
        expect(page.locator("#counts")).to_have_text("3 matching · 2 kept")
    reselect_clips(DatasetDirectory.from_path(ingested_dataset_copy), SelectionRules(min_seconds=9))
    assert [(clip["kept"], clip["approved"]) for clip in read_clip_rows(ingested_dataset_copy)[:3]] == [
        (False, False),
        (True, True),
        (False, False),
    ]


def test_withdrawal_covers_source_and_duplicates_until_reinstated(page, ingested_dataset_copy):
    sources = read_source_rows(ingested_dataset_copy)
    sources[1]["creator"], sources[2]["creator"] = "@Ann_Dances", "ann_dances_too"
    add_duplicate_source(ingested_dataset_copy, sources, 0)
    rewrite_catalog(ingested_dataset_copy, sources, min_seconds=0, max_seconds=3, min_motion=0)
    dataset, dialog = DatasetDirectory.from_path(ingested_dataset_copy), page.locator("dialog")
    other_labels = [KEPT, KEPT, "kept · val", "kept · val"]
    withdrawn_labels = [UNDER_AGE] * 2 + other_labels + [REASONS["excluded"]] * 2
    with run_server(ingested_dataset_copy) as url:
        badges = load_grid(page, url)
        press_keys(page, "1")
        expect(page.locator("#notice")).to_contain_text("ann_dances has 1 other video, with 2 kept clips.")
        expect(badges).to_have_text(withdrawn_labels)
        expect(page.get_by_text("Withdrawn: no preview")).to_have_count(4)
        assert (
            send_request(url, f"/media/full/{read_clip_rows(ingested_dataset_copy)[1]['clip_id']}")[0] == 400
        )

        for keys in (["k"], ["Enter", "t"]):
            press_keys(page, *keys)
            expect(dialog).to_contain_text(f"withdrawn: {REVIEW_REASONS['under_age']}")
            expect(dialog).to_be_visible()
            press_keys(page, "k", "Enter")  # the focus is on Cancel
            expect(dialog).to_be_hidden()
        trim = {"clip_id": read_clip_rows(ingested_dataset_copy)[1]["clip_id"], "frame_range": [3, 9]}
        assert send_request(url, "/api/keep", trim)[0] == 409
        assert [decision.verdict for decision in read_decisions(dataset).values()] == ["reject"]

        press_keys(page, "Escape", "k")
        page.click("#confirm-reinstate")
        expect(badges).to_have_text([KEPT, APPROVED, *other_labels] + [REASONS["duplicate"]] * 2)
        assert not Exclusions.from_dataset(dataset).withdrawn_sources
        press_keys(page, "u")
        expect(badges).to_have_text(withdrawn_labels)
        press_keys(page, "u")
        expect(badges.first).to_have_text(KEPT)
        assert not read_decisions(dataset)

        press_keys(page, "2")
        page.click("#show-creator")
        expect(badges).to_have_text([NO_CONSENT] * 2 + [KEPT] * 2)


def test_every_model_verdict_can_be_kept_trimmed_and_annotated(page, ingested_dataset_copy):
    sources = read_source_rows(ingested_dataset_copy)
    for source_index, verdict, start_frame, end_frame in (
        (0, "transition", 12, 30),
        (0, "blank", 42, 60),
        (0, "frozen", 72, 108),
        (1, "no_person", 0, 36),
        (1, "second_person", 66, 108),
        (2, "not_dancing", 0, 96),
    ):
        inject_verdict(ingested_dataset_copy, sources[source_index], verdict, start_frame, end_frame)
    rewrite_catalog(ingested_dataset_copy, sources)
    rejected_clips = read_clip_rows(ingested_dataset_copy, kept=False)
    segments = [
        next(clip for clip in rejected_clips if clip["reasons"] == [verdict])
        for verdict in OVERRIDABLE_REASONS
    ]
    assert all(segment["motion"] is None for segment in segments)

    with run_server(ingested_dataset_copy) as url:
        badges = load_grid(page, url, "&show=rejected")
        expect(badges).to_have_count(len(rejected_clips))
        press_keys(page, *("k" if clip in segments else "ArrowRight" for clip in rejected_clips))
        expect(badges.filter(has_text=APPROVED)).to_have_count(len(segments))
        assert [clip["clip_id"] for clip in read_clip_rows(ingested_dataset_copy, kept=True)] == [
            clip["clip_id"] for clip in segments
        ]
        press_keys(page, *["u"] * len(segments))
        expect(page.locator("#counts")).to_have_text(f"{len(rejected_clips)} matching · 0 kept")
        expect(badges.filter(has_text=SAVING)).to_have_count(0)
        for segment in segments:
            assert (
                send_request(url, "/api/keep", {"clip_id": segment["clip_id"], "frame_range": [5, 8]})[0]
                == 200
            )
    kept_clips = read_clip_rows(ingested_dataset_copy, kept=True)
    assert [(clip["start_s"], clip["frames"]) for clip in kept_clips] == [
        (pytest.approx(clip["start_s"] + 5 / FPS), 4) for clip in segments
    ]
    assert not all(clip["track"] for clip in kept_clips)
    with mock.patch("annotate.jobs.runner.run_stage", run_stage_in_process):
        run_command("annotate", ingested_dataset_copy, annotator="lite")
    assert [
        len(tiktok3k.decode(sample)["seg"]) for sample in read_samples(ingested_dataset_copy).values()
    ] == [4] * 6


def test_keep_is_refused_with_an_explanation_for_blocking_reasons(page, ingested_dataset_copy):
    sources = read_source_rows(ingested_dataset_copy)
    inject_verdict(ingested_dataset_copy, sources[0], "damaged", 0, 6)
    sources[0]["end_s"], sources[1]["creator"] = 4.5, sources[2]["creator"]
    add_duplicate_source(ingested_dataset_copy, sources, 0)
    rewrite_catalog(ingested_dataset_copy, sources)
    dataset = DatasetDirectory.from_path(ingested_dataset_copy)

    def assert_keep_is_refused(session, reason):
        clip = next(clip for clip in read_clip_rows(ingested_dataset_copy) if reason in clip["reasons"])
        with pytest.raises(Tiktok3kError, match=re.escape(KEEP_BLOCKERS[reason])):
            session.keep_clip(clip["clip_id"], reinstate_source=True)

    with run_server(ingested_dataset_copy) as url:
        load_grid(page, url, "&reason=damaged")
        press_keys(page, "k")
        expect(page.locator("#toasts")).to_contain_text(KEEP_BLOCKERS["damaged"])
        press_keys(page, "Enter")
        page.locator("#timeline button").last.click()
        expect(page.locator("#keep-blocker")).to_contain_text(KEEP_BLOCKERS["outside_span"])
    with open_session(ingested_dataset_copy) as session:
        for reason in ("damaged", "outside_span", "links_splits"):
            assert_keep_is_refused(session, reason)
        # Otherwise selection would delete the consent markers below, which no manifest has.
        shutil.rmtree(dataset.inputs_directory)
        dataset.consent_directory.mkdir(exist_ok=True)
        for suffix, reason in ((".ambiguous", "withheld"), (".refused", "excluded")):
            (dataset.consent_directory / f"{DUPLICATE_ID}{suffix}").touch()
            reselect_clips(dataset)
            assert_keep_is_refused(session, reason)
    assert not read_decisions(dataset)


def test_unknown_reason_is_shown_as_its_code_and_can_be_overruled(page, ingested_dataset_copy, tmp_path):
    clips_path = ingested_dataset_copy / "catalog" / catalog.CLIPS_FILE
    table = pq.read_table(clips_path)
    rows = table.to_pylist()
    rows[0].update(kept=False, split=None, reasons=["plugin_reason"])
    pq.write_table(pa.Table.from_pylist(rows, table.schema), clips_path)
    run_report(ingested_dataset_copy, out=tmp_path / "report")
    assert "plugin_reason" in (tmp_path / "report/report.html").read_text()
    with run_server(ingested_dataset_copy) as url:
        badges = load_grid(page, url, "&reason=plugin_reason")
        expect(badges).to_have_text(["plugin_reason"])
        press_keys(page, "k")
        expect(badges).to_have_text([APPROVED])


def test_threshold_effect_equals_apply_and_focused_controls_receive_keys(page, ingested_dataset_copy):
    sources = read_source_rows(ingested_dataset_copy)
    add_duplicate_source(ingested_dataset_copy, sources, 0)
    rewrite_catalog(ingested_dataset_copy, sources, min_seconds=4.5, min_motion=0.1234, target=4)
    dataset, effect = DatasetDirectory.from_path(ingested_dataset_copy), page.locator("#effect")
    duplicate = REASONS["duplicate"]
    with run_server(ingested_dataset_copy) as url:
        badges = load_grid(page, url)
        expect(badges).to_have_text([KEPT, KEPT, TOO_SHORT, duplicate])
        press_keys(page, "ArrowRight", "ArrowRight", "ArrowRight", "k")
        expect(badges).to_have_text([duplicate, KEPT, TOO_SHORT, APPROVED])
        page.focus("[name=min_seconds]")
        press_keys(page, "ArrowLeft")
        expect(effect).to_have_text("1 newly kept, 0 newly rejected")
        press_keys(page, *["ArrowRight"] * 4)
        expect(effect).to_have_text("0 newly kept, 1 newly rejected")  # not the approved clip
        page.select_option("[name=show]", "newly_rejected")
        expect(page.locator(".card")).to_contain_text(["a slow sway"])
        expect(badges).to_have_count(1)

        reselect_clips(dataset, SelectionRules(min_side=100))  # another process changes another rule
        rules = catalog.read_stored_rules(dataset)
        page.focus("#apply")
        with dataset.acquire_write_lock():
            press_keys(page, "Enter")
            expect(effect).to_have_text("Applying…")
            expect(page.locator("#effect-progress")).to_be_visible()
        expect(badges).to_have_text([TOO_SHORT] * 3 + [APPROVED])
        expect(page.locator("#detail")).to_be_hidden()
        assert catalog.read_stored_rules(dataset) == rules | {"min_seconds": 6}

        # The first source passes again, but is a duplicate. Its own keep overrules that.
        page.fill("[name=min_seconds]", "5")
        expect(effect).to_have_text("0 newly kept, 0 newly rejected")
        page.click("#apply")
        expect(badges.first).to_have_text(duplicate)
        expect(effect).to_contain_text("Move a slider")  # keys are ignored until the list has reloaded
        press_keys(page, "k")
        expect(badges).to_have_text([APPROVED, TOO_SHORT, TOO_SHORT, APPROVED])
