"""The learned order of the review queue, and its proposals.

The dataset has four groups of sources: the rules keep or reject them by their motion, and the reviewer
keeps or rejects them by their embedding.
"""

import shutil
from dataclasses import replace
from itertools import product
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from benchmarks import review_order
from curation.catalog_builder import reselect_clips
from curation.measure.measurements import SourceMeasurements
from curation.select.decisions import read_decisions
from curation.select.rules import SelectionRules
from tests.app import review_support
from tests.app.review_support import (
    APPROVED,
    add_duplicate_source,
    load_grid,
    open_session,
    press_keys,
    rewrite_catalog,
    run_server,
)
from tests.support import read_clip_rows, read_source_rows
from tiktok3k.dataset.embeddings import EMBEDDING_SIZE, SEGMENT_CACHE_FILE
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k_app.review.catalog_view import CatalogView
from tiktok3k_app.review.preference_model import PreferenceModel
from tiktok3k_app.review.queries import query_clip_ids

browser, page = review_support.browser, review_support.page

GROUPS = ("kept-good", "kept-bad", "rejected-good", "rejected-bad")
"""The rules' verdict and the reviewer's. A source's creator is its group."""
GROUP_SIZE, TRAINING_COUNT = 7, 4


@pytest.fixture(scope="module")
def grouped_dataset(ingested_dataset, tmp_path_factory):
    directory = shutil.copytree(ingested_dataset, tmp_path_factory.mktemp("groups") / "dataset")
    dataset, templates = DatasetDirectory.from_path(directory), read_source_rows(directory)
    slow_clip, *_, fast_clip = sorted(read_clip_rows(directory, kept=True), key=lambda clip: clip["motion"])
    random, sources = np.random.default_rng(0), []
    good_center, bad_center = random.standard_normal((2, EMBEDDING_SIZE))
    for index, group in product(range(GROUP_SIZE), GROUPS):
        template = templates[(fast_clip if group.startswith("kept") else slow_clip)["source_row"]]
        measurements, source_id = (
            SourceMeasurements.from_file(dataset, template["source_id"]),
            f"{len(sources):016x}",
        )
        embeddings = random.normal(
            good_center if "good" in group else bad_center, 0.5, measurements.embeddings.shape
        )
        fingerprint = random.uniform(0, 255, measurements.fingerprint.shape)
        replace(
            measurements, embeddings=np.float16(embeddings), fingerprint=np.float16(fingerprint)
        ).write_file(dataset, source_id)
        names = {"source_id": source_id, "input": f"{group}-{index}.mp4", "creator": group}
        sources.append(template | names | {"split": None, "asked_split": "train"})
    rewrite_catalog(directory, sources, min_motion=(slow_clip["motion"] + fast_clip["motion"]) / 2)
    return directory


@pytest.fixture
def directory(grouped_dataset, tmp_path):
    return shutil.copytree(grouped_dataset, tmp_path / "dataset")


@pytest.fixture(scope="module")
def clip_ids(grouped_dataset):
    """By group."""
    clips = read_clip_rows(grouped_dataset)
    assert [clip["kept"] for clip in clips] == [group.startswith("kept") for group in GROUPS] * GROUP_SIZE
    return {
        group: [clip["clip_id"] for clip in clips[index :: len(GROUPS)]] for index, group in enumerate(GROUPS)
    }


def decide_on_groups(session, clip_ids, groups=GROUPS):
    for group in groups:
        for clip_id in clip_ids[group][:TRAINING_COUNT]:
            session.keep_clip(clip_id) if "good" in group else session.reject_clip(clip_id, "other")
    session.catalog_updater.update_catalog()
    return session.prediction_updater.update_predictions()


def list_kept_ids(directory):
    return {clip["clip_id"] for clip in read_clip_rows(directory, kept=True)}


def test_wrong_verdicts_come_first_and_accepted_proposals_do_not_train(directory, clip_ids):
    keep_ids, reject_ids = (set(clip_ids[group][TRAINING_COUNT:]) for group in ("rejected-good", "kept-bad"))
    with open_session(directory) as session:
        predictions = decide_on_groups(session, clip_ids)
        view = session.catalog_updater.read_state().view
        order = query_clip_ids(session.dataset, view, {}, predictions.error_probabilities)
        assert set(order[: len(keep_ids | reject_ids)]) == keep_ids | reject_ids
        assert predictions.proposed_ids == {"keep": keep_ids, "reject": reject_ids}

        kept_ids = list_kept_ids(directory)
        results = [session.accept_proposals(verdict, order) for verdict in ("keep", "reject")]
        assert [result["clip_count"] for result in results] == [len(keep_ids), len(reject_ids)]
        assert reject_ids <= Exclusions.from_dataset(session.dataset).rejected_clips
        session.catalog_updater.update_catalog()
        assert list_kept_ids(directory) == {*clip_ids["kept-good"], *clip_ids["rejected-good"]}
        updated = session.prediction_updater.update_predictions()
        assert updated.training_count == predictions.training_count == TRAINING_COUNT * len(GROUPS)
        assert updated.error_probabilities.items() < predictions.error_probabilities.items()

        for result in results:
            session.undo_action(result["action_id"])
    assert list_kept_ids(directory) == kept_ids
    assert len(read_decisions(DatasetDirectory.from_path(directory))) == predictions.training_count


def test_corrections_alone_give_no_proposal(directory, clip_ids):
    with open_session(directory) as session:
        predictions = decide_on_groups(session, clip_ids, ("kept-bad", "rejected-good"))
        assert predictions.error_probabilities[clip_ids["kept-bad"][-1]] > 0.8
        assert not any(predictions.proposed_ids.values())


def test_proposals_overrule_no_withdrawal_duplicate_exact_rule_or_decision(directory, clip_ids):
    sources, source_rows = (
        read_source_rows(directory),
        {x["clip_id"]: x["source_row"] for x in read_clip_rows(directory)},
    )
    duplicated_id, withdrawn_id, rejected_id = clip_ids["rejected-good"][TRAINING_COUNT:]
    add_duplicate_source(directory, sources, source_rows[duplicated_id], asked_split="train")
    rewrite_catalog(
        directory, sources, min_motion=CatalogView(DatasetDirectory.from_path(directory)).rules.min_motion
    )
    with open_session(directory) as session:
        predictions = decide_on_groups(session, clip_ids)
        assert predictions.proposed_ids["keep"] == {withdrawn_id, rejected_id}

        session.catalog_updater.update_catalog({"min_side": 1000})
        assert not any(session.prediction_updater.update_predictions().proposed_ids.values())
        session.catalog_updater.update_catalog({"min_side": 360})

        # The catalog does not include these two yet.
        session.reject_clip(withdrawn_id, "under_age")
        assert session.prediction_updater.update_predictions().training_count == predictions.training_count
        session.reject_clip(rejected_id, "other")
        assert session.accept_proposals("keep", [duplicated_id, withdrawn_id, rejected_id])["clip_count"] == 0


def test_proposed_rejection_of_a_duplicate_leaves_the_reviewers_keep(directory, clip_ids):
    sources, proposed_id = read_source_rows(directory), clip_ids["kept-bad"][-1]
    view = CatalogView(DatasetDirectory.from_path(directory))
    add_duplicate_source(
        directory, sources, view.get_clips([proposed_id])[0]["source_row"], asked_split="train"
    )
    rewrite_catalog(directory, sources, min_motion=view.rules.min_motion, keep_duplicates=True)
    duplicate_id = read_clip_rows(directory)[-1]["clip_id"]
    with open_session(directory) as session:
        decide_on_groups(session, clip_ids)
        session.keep_clip(duplicate_id)
        for clip_id in clip_ids["kept-bad"][TRAINING_COUNT:-1]:
            session.reject_clip(clip_id, "other")
        with mock.patch("tiktok3k_app.review.proposals.PROPOSAL_THRESHOLD", 0.5):
            assert session.accept_proposals("reject", [proposed_id])["clip_count"] == 1
    assert list_kept_ids(directory) & {proposed_id, duplicate_id} == {duplicate_id}


def test_failed_fit_is_reported_and_retried(directory, clip_ids):
    cache_path = directory / "catalog" / SEGMENT_CACHE_FILE
    with open_session(directory) as session:
        session.keep_clip(clip_ids["kept-good"][0])
        cache_path.write_bytes(b"truncated")
        assert not session.prediction_updater.update_predictions().error_probabilities
        assert f"tiktok3k select {directory}" in session.prediction_updater.error
        reselect_clips(session.dataset, SelectionRules())
        assert session.prediction_updater.update_predictions().training_count == 1
        assert session.prediction_updater.error is None


@pytest.fixture(scope="module")
def model(grouped_dataset):
    return PreferenceModel.from_view(CatalogView(DatasetDirectory.from_path(grouped_dataset)))


@settings(max_examples=20)
@given(st.integers(0, GROUP_SIZE * len(GROUPS) - 1), st.booleans())
def test_first_decision_moves_its_clip_from_the_rules_logit_towards_it(model, index, is_kept):
    changes = model.predict_logits(np.array([index]), np.array([is_kept])) - model.rule_logits
    assert np.isfinite(changes).all()
    assert (changes[index] > 0) == is_kept


def test_page_accepts_undoes_and_reverts_proposals(page, directory, clip_ids):
    with open_session(directory) as session:
        decide_on_groups(session, clip_ids)
    page.route("**/media/**", lambda route: route.abort())  # encoding the previews is slow
    accepted_label, accept_button = "✕ accepted proposal", page.locator("#accept-proposals")
    with run_server(directory) as url:
        badges = load_grid(page, url, "&show=proposed_keep")
        expect(page.locator("#model-status")).to_have_text("Learned from 16 decisions.")
        page.get_by_role("button", name="3 to reject").click()
        expect(accept_button).to_have_text("Accept: reject 3 clips")
        expect(page.locator(".card .proposal")).to_contain_text(["reject?"] * 3)
        accept_button.click()
        expect(badges).to_have_text([accepted_label] * 3)
        expect(accept_button).to_be_hidden()
        press_keys(page, "u")
        expect(badges).to_have_text(["kept · train"] * 3)
        accept_button.click()
        expect(badges).to_have_text([accepted_label] * 3)
        press_keys(page, "k")
        expect(badges).to_have_text([APPROVED, accepted_label, accepted_label])
        page.get_by_role("button", name="Revert 2 accepted").click()
        expect(badges).to_have_text([APPROVED, "kept · train", "kept · train"])
    assert len(read_decisions(DatasetDirectory.from_path(directory))) == 17


def test_page_reorders_only_the_pages_that_it_has_not_shown(page, directory, clip_ids):
    def shrink_pages(route):
        response = route.fetch()
        route.fulfill(response=response, body=response.text().replace("PAGE_SIZE = 36", "PAGE_SIZE = 4"))

    page.route("**/media/**", lambda route: route.abort())
    page.route("**/static/grid.js", shrink_pages)
    titles = page.locator(".card p[title]:not(.tags)")
    with run_server(directory) as url:
        load_grid(page, url, "&sort=error_probability")
        first_titles = titles.all_text_contents()
        with open_session(directory) as session:  # as another process would
            decide_on_groups(session, clip_ids)
        expect(page.locator("#model-status")).to_have_text("Learned from 16 decisions.")
        expect(page.locator("#counts")).to_have_text("28 matching · 14 kept")
        page.evaluate("import('/static/sidebar.js').then((sidebar) => sidebar.refreshPredictions())")
        assert titles.all_text_contents() == first_titles
        page.click("#next-page")
        expect(page.locator("#page-range")).to_have_text("5\N{EN DASH}8 of 28")
        expect(page.locator(".card .proposal:visible")).to_have_count(4)
        page.get_by_role("button", name="Refresh order").click()
        expect(page.locator("#page-range")).to_have_text("1\N{EN DASH}4 of 28")
        expect(page.locator(".card .proposal:visible")).to_have_count(4)


def test_benchmark_reads_labels_and_reports_every_order(grouped_dataset, tmp_path, capsys):
    rows = [
        f"{group}-{index}.mp4,{'keep' if 'good' in group else 'reject'},outdoor,ballet,test"
        for group, index in product(GROUPS, range(GROUP_SIZE))
    ]
    (path := tmp_path / "labels.csv").write_text("\n".join(["file,verdict,setting,genre,split", *rows]))
    review_order.main(grouped_dataset, path, split="test", decision_count=8, seed_count=1)
    output = capsys.readouterr().out
    assert "the labelled verdicts. 14 wrong verdicts in 28 clips" in output
    assert "learned, refitted order" in output
