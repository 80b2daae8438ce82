"""Scores the clips that have no stored result, and writes the files that summarize all clips.

A clip is a pair of a real and a generated video, and its result holds quality metrics such as PSNR and SSIM.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tiktok3k import __version__
from tiktok3k.cluster.ray_session import get_cpu_count
from tiktok3k.diagnostics.progress import create_progress_bar
from tiktok3k.storage.atomic import write_json
from tiktok3k.storage.csv_io import write_csv
from tiktok3k.storage.lease import acquire_lease
from training.evaluation.clips import ClipScorer, EvaluationClip
from training.evaluation.evaluator import Evaluator
from training.evaluation.file_names import CLIPS_FILE, JSON_FILE, MARKDOWN_FILE
from training.evaluation.store import EvaluationStore
from training.evaluation.summary import summarize_results
from training.evaluation.tables import format_summary

_MAX_CONCURRENT_CLIP_COUNT = 8


def score_clips(
    scorer: ClipScorer, clips: Sequence[EvaluationClip], evaluator: Evaluator, store: EvaluationStore
) -> None:
    """Store the result of each of `clips`. `scorer` drops any that the user removed or rejected meanwhile."""

    def score_clip(clip: EvaluationClip) -> None:
        if (result := scorer.score_clip(clip, evaluator)) is None:
            scorer.clips.remove(clip)
        else:
            store.write_result(clip, result)

    executor = ThreadPoolExecutor(min(get_cpu_count(), _MAX_CONCURRENT_CLIP_COUNT))
    uses_threads = scorer.supports_threads and not evaluator.networks  # torch uses all cores, or one GPU
    try:
        completions = executor.map(score_clip, clips) if uses_threads else map(score_clip, clips)
        for _ in create_progress_bar(completions, description="Scoring", unit="clip", total=len(clips)):
            pass
    finally:
        executor.shutdown(cancel_futures=True)


def write_summary(scorer: ClipScorer, evaluator: Evaluator, store: EvaluationStore) -> dict[str, Any]:
    """Aggregate the stored results, write the three summary files, and return the JSON's content."""
    result = summarize_results(scorer.clips, list(map(store.get_result_path, scorer.clips)), evaluator)
    result |= {**scorer.build_metadata(), "tiktok3k_version": __version__}
    rows = [{"name": clip["name"], "frames": clip["frames"], **clip["scores"]} for clip in result["clips"]]
    # A lease is a file lock on the output directory. Two Slurm tasks can finish at once.
    with acquire_lease(store.output.root / ".lease"):
        with store.output.write_entry(CLIPS_FILE) as path:
            write_csv(path, rows)
        with store.output.write_entry(MARKDOWN_FILE) as path:
            path.write_text(format_summary(result), "utf-8")
        with store.output.write_entry(JSON_FILE) as path:
            write_json(path, result)
    return result
