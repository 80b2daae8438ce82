from itertools import combinations

import numpy as np
import pytest

import tiktok3k
from tests.support import read_clip_rows, read_samples
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.features.extractors import FEATURE_EXTRACTORS
from tiktok3k.features.store import FeatureStore, get_feature_key
from tiktok3k.shards.exclusions import Exclusions
from tiktok3k.video.clip import VideoClip
from tiktok3k_app.api import run_command


def test_reader_returns_tables_and_arrays(annotated_dataset):
    reader = tiktok3k.DatasetReader(annotated_dataset)
    assert reader.read_clips().to_pylist() == read_clip_rows(annotated_dataset, kept=True)
    assert reader.read_clips(include_rejected=True).to_pylist() == read_clip_rows(annotated_dataset)
    assert reader.read_sources().num_rows == 5
    clip_id, sample = next(iter(read_samples(annotated_dataset).items()))
    np.testing.assert_equal(reader.read_arrays(clip_id), tiktok3k.decode(sample))
    with pytest.raises(tiktok3k.Tiktok3kError, match="no annotated clip with clip_id 'x'"):
        reader.read_arrays("x")


def test_reader_returns_features_and_obeys_exclusions(dataset):
    reader, directory = tiktok3k.DatasetReader(dataset), DatasetDirectory.from_path(dataset)
    features = {
        "caption": "a sway",
        "tags": ["solo", "indoor"],
        "score": 0.5,
        "embedding": np.arange(3.0),
        "none": [],
    }
    (store := FeatureStore(directory, "tags", "uninstalled:TAGS", 3)).write_extractor_record()
    first, *others = clips = reader.read_clips().to_pylist()
    for clip in clips:
        store.write_features(get_feature_key(clip), features)
    Exclusions(rejected_clips=frozenset([first["clip_id"]])).write_files(directory)
    np.testing.assert_equal(reader.read_features("tags"), {clip["clip_id"]: features for clip in others})
    assert reader.read_clips().to_pylist() == others
    with pytest.raises(tiktok3k.Tiktok3kError, match="is excluded"):
        reader.read_arrays(first["clip_id"])


def test_run_command_passes_flags_and_raises_errors(ingested_dataset_copy, capsys):
    run_command("select", ingested_dataset_copy, min_seconds=4.8, full_body=False, target=None)
    assert len(read_clip_rows(ingested_dataset_copy, kept=True)) == 1
    run_command("annotate", ingested_dataset_copy, annotator="lite", maps=["seg", "depth"], dry_run=True)
    assert "lite full (skeleton, seg, depth;" in capsys.readouterr().out
    with pytest.raises(tiktok3k.Tiktok3kError, match="min-secs"):
        run_command("select", ingested_dataset_copy, min_secs=1)
    with pytest.raises(tiktok3k.Tiktok3kError, match="--limit must be greater than 0, got 0"):
        run_command("annotate", ingested_dataset_copy, limit=0)


def test_dinov2_embedding_is_closest_within_a_clip(ingested_dataset):
    dataset = DatasetDirectory.from_path(ingested_dataset)
    sources = {row["source_id"]: row for row in catalog.read_sources(dataset).to_pylist()}
    plugin = FEATURE_EXTRACTORS.load_plugin("dinov2")
    clips = [
        VideoClip.from_clip_row(
            row, catalog.resolve_source_path(dataset, sources[row["source_id"]]), plugin.max_height
        )
        for row in read_clip_rows(ingested_dataset, kept=True)
    ]
    extract_features = plugin.load_extractor()
    head, *embeddings = (
        extract_features(clip)["embedding"] for clip in [clips[0].truncate_frames(48), *clips]
    )
    assert (head.shape, np.linalg.norm(head)) == ((384,), pytest.approx(1))
    assert head @ embeddings[0] > max(first @ second for first, second in combinations(embeddings, 2))
