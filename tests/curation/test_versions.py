"""A new `MEASUREMENT_VERSION` or `SCORER_VERSION` replaces stored results without losing clips."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors import safe_open

from annotate.jobs.plan import AnnotationPlan
from curation.catalog_builder import reselect_clips
from curation.ingest import run_ingest
from curation.measure import measurements
from curation.measure.measurements import EXCLUDED_VIDEO_ID_PREFIX, SourceMeasurements
from curation.measure.versions import list_outdated_sources
from curation.select import cache
from curation.select.duplicates import incremental
from curation.select.rules import SelectionRules
from curation.summary import format_catalog_summary
from tests.support import FPS, read_clip_rows, read_source_rows
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k_app.commands.remove import SourceQuery, run_remove
from tiktok3k_app.commands.verify import run_verify


@pytest.fixture
def directory(workspace):
    return DatasetDirectory.from_path(workspace.dataset)


def increment_measurement_version(monkeypatch):
    monkeypatch.setattr(measurements, "MEASUREMENT_VERSION", measurements.MEASUREMENT_VERSION + 1)


def patch_measure_sources(monkeypatch, measure_source):
    """Replace the workers with `measure_source(source_id)`, which returns a pending reason or None."""

    def measure_sources(dataset, tasks, *_):
        return {task.source_id: reason for task in tasks if (reason := measure_source(task.source_id))}

    monkeypatch.setattr("curation.pipeline.measure_sources", measure_sources)


def read_statuses(directory):
    return [source["status"] for source in read_source_rows(directory.root)]


def test_outdated_sources_stay_ok_and_keep_their_samples(directory, monkeypatch):
    clips, expected_samples = read_clip_rows(directory.root), AnnotationPlan(directory).expected_samples
    increment_measurement_version(monkeypatch)
    for _ in range(2):
        reselect_clips(directory)
        assert read_statuses(directory) == ["ok"] * 4 + ["failed"]
        assert "An earlier release measured 4 sources" in format_catalog_summary(directory)
        assert read_clip_rows(directory.root) == clips
    assert AnnotationPlan(directory).expected_samples == expected_samples
    run_verify(directory.root)


def test_ingest_measures_the_outdated_sources_of_every_input(workspace, directory, monkeypatch):
    def measure_source(source_id):
        previous = SourceMeasurements.from_file(directory, source_id)
        replace(previous, quality=previous.quality * [1, 0, 1]).write_file(directory, source_id)
        measured_ids.append(source_id)

    removed_id, *source_ids = (source["source_id"] for source in read_source_rows(directory.root)[:4])
    run_remove(directory.root, query=SourceQuery(source=(removed_id,)), yes=True)
    increment_measurement_version(monkeypatch)
    measured_ids = []
    patch_measure_sources(monkeypatch, measure_source)
    for _ in range(2):
        run_ingest(str(workspace.videos / "second.mp4"), dataset=directory.root)
    assert sorted(measured_ids) == sorted(source_ids)
    assert "pending" not in read_statuses(directory)
    assert {clip["sharpness"] for clip in read_clip_rows(directory.root, kept=True)} == {0}
    assert EXCLUDED_VIDEO_ID_PREFIX + removed_id in measurements.list_measured_sources(directory)
    assert not list_outdated_sources(directory)


def test_failure_to_measure_again_keeps_the_clips(workspace, directory, monkeypatch):
    clips, manifest_text = read_clip_rows(directory.root), (workspace.videos / "manifest.csv").read_text()
    increment_measurement_version(monkeypatch)
    patch_measure_sources(monkeypatch, lambda source_id: "out of memory")
    with pytest.raises(Tiktok3kError, match="4 rows still pending"):
        workspace.ingest_rows(manifest_text)
    assert read_source_rows(directory.root)[0]["reason"].endswith("out of memory")
    patch_measure_sources(monkeypatch, lambda name: measurements.write_failure(directory, name, "truncated"))
    workspace.ingest_rows(manifest_text)
    assert read_statuses(directory) == ["ok"] * 4 + ["failed"]
    assert read_clip_rows(directory.root) == clips


def test_kept_clip_survives_new_measurements_unless_it_contains_a_cut(workspace, directory, monkeypatch):
    def measure_source(source_id):
        previous = SourceMeasurements.from_file(directory, source_id)
        shots, transitions = previous.shots - [0, 0, 0, 0, 0, 0, 0, 2], previous.transitions
        if source_id == clips[0]["source_id"]:
            shots, transitions = shots.repeat(2, 0), np.array([[6, 6]])
            shots[0, 1] = shots[1, 0] = 6
        is_blank = np.arange(len(previous.blank)) < 3
        replace(previous, shots=shots, transitions=transitions, blank=is_blank).write_file(
            directory, source_id
        )

    clips, samples = read_clip_rows(directory.root, kept=True), AnnotationPlan(directory).expected_samples
    increment_measurement_version(monkeypatch)
    patch_measure_sources(monkeypatch, measure_source)
    workspace.ingest_rows((workspace.videos / "manifest.csv").read_text())
    assert AnnotationPlan(directory).expected_samples[1:] == samples[1:]
    assert read_clip_rows(directory.root, kept=True)[0]["start_s"] == pytest.approx(6 / FPS)
    reselect_clips(directory, SelectionRules(max_seconds=19))
    assert read_clip_rows(directory.root, kept=True)[1]["start_s"] == pytest.approx(3 / FPS)


@pytest.mark.parametrize("is_outdated", [False, True])
def test_repeated_selection_opens_no_measurements(directory, monkeypatch, is_outdated):
    if is_outdated:
        increment_measurement_version(monkeypatch)
    reselect_clips(directory)
    monkeypatch.setattr(measurements, "safe_open", open_file := Mock(wraps=safe_open))
    reselect_clips(directory, SelectionRules(min_motion=0.2))
    open_file.assert_not_called()


def test_new_scorer_version_recomputes_segments_and_keeps_matches(directory, monkeypatch):
    reselect_clips(directory)
    monkeypatch.setattr("curation.select.scores._SCORE_DECIMALS", 0)
    monkeypatch.setattr(incremental, "update_duplicate_matches", find_matches := Mock())
    reselect_clips(directory)
    assert 0 < read_clip_rows(directory.root)[0]["quality"] < 1
    monkeypatch.setattr(cache, "SCORER_VERSION", cache.SCORER_VERSION + 1)
    reselect_clips(directory)
    assert read_clip_rows(directory.root)[0]["quality"] in (0, 1)
    find_matches.assert_not_called()
