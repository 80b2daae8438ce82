"""The latency of text and similarity search over many clips, and its accuracy on labelled videos."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.common import measure_cost, report_metric
from benchmarks.review_order import read_label_tables
from tiktok3k.cli import create_app, run_app
from tiktok3k.dataset import catalog
from tiktok3k.dataset.embeddings import EMBEDDING_SIZE, EMBEDDING_TYPE, SEGMENT_CACHE_FILE, encode_embedding
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tables import write_table
from tiktok3k.search import ClipSearch, embed_query
from tiktok3k.shards.exclusions import read_kept_clips

app = create_app("python -m benchmarks.search")
_MAX_LATENCY_S = 0.3
_TEXTS = ("outdoor ballet", "hip hop in a studio", "a man on a rooftop", "a red dress", "a dance at night")
_WHERE = "quality > 0.5 AND split = 'train'"
_MIN_RELEVANT_COUNT = 3


@app.command(name="latency")
def measure_latency(template_dataset: Path, clip_count: int = 30_000) -> None:
    """Time searches over CLIP_COUNT copies of TEMPLATE_DATASET's clips, with random embeddings."""
    with tempfile.TemporaryDirectory() as directory:
        clip_ids = _replicate_clips(DatasetDirectory.from_path(template_dataset), Path(directory), clip_count)
        search = ClipSearch(directory)
        print(f"Loading the text encoder: {measure_cost(partial(embed_query, 'a dance'))}")
        print(f"Reading the embeddings: {measure_cost(search.count_unsearchable_clips)}")
        search.search_similar(clip_ids[0], where=_WHERE)  # imports DuckDB
        cases = {
            "Text": [partial(search.search_text, text) for text in _TEXTS],
            "Text with --where": [partial(search.search_text, f"{text}.", where=_WHERE) for text in _TEXTS],
            "--like": [partial(search.search_similar, clip_id) for clip_id in clip_ids[: len(_TEXTS)]],
        }
        for name, queries in cases.items():  # no text repeats, since its embedding would be cached
            wall_s, cpu_s = np.median([measure_cost(query)[:2] for query in queries], 0)
            label = f"{name}, {clip_count:,} clips, median CPU time ({wall_s:.3f} s wall)"
            report_metric(label, cpu_s, max_value=_MAX_LATENCY_S, unit=" s")


def _replicate_clips(template: DatasetDirectory, path: Path, clip_count: int) -> list[str]:
    """Write the two tables that a search reads, and return the clip ids."""
    directory, clips = DatasetDirectory.ensure_dataset(path).catalog_directory, read_kept_clips(template)
    clip_ids = [f"{index:016x}" for index in range(clip_count)]
    clips = clips.take(np.arange(clip_count) % len(clips)).drop_columns("clip_id")
    write_table(directory / catalog.CLIPS_FILE, clips.append_column("clip_id", [clip_ids]), {})
    vectors = np.random.default_rng(0).standard_normal((clip_count, EMBEDDING_SIZE), np.float32)
    embeddings = pa.array(map(encode_embedding, vectors), EMBEDDING_TYPE)
    write_table(directory / SEGMENT_CACHE_FILE, pa.table({"clip_id": clip_ids, "embedding": embeddings}), {})
    return clip_ids


@app.command(name="accuracy")
def measure_accuracy(dataset: Path, *label_tables: Path, split: str | None = None) -> None:
    """Search for each labelled setting and genre. The arguments are as for `benchmarks.review_order`.

    The metric is the precision in the first R videos, where R videos have the label.
    """
    search, labels = ClipSearch(dataset), read_label_tables(label_tables, split)
    sources = catalog.read_sources(DatasetDirectory.from_path(dataset), ["input"])
    file_names = [Path(text).name for text in sources["input"].to_pylist()]
    for column in ("setting", "genre"):
        values = {name: row[column] for name, row in labels.items() if row.get(column)}
        for value in sorted(set(values.values()) - {"other"}):
            results = search.search_text(text := f"{value} dance", limit=2**31)
            names = dict.fromkeys(file_names[index] for index in results["source_row"].to_pylist())
            is_relevant = [values[name] == value for name in names if name in values]
            if (count := sum(is_relevant)) >= _MIN_RELEVANT_COUNT:
                label = f"{text!r}, precision in the first {count} of {len(is_relevant)} videos"
                report_metric(label, round(100 * np.mean(is_relevant[:count])), unit="%")


if __name__ == "__main__":
    run_app(app)
