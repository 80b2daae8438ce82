"""Recall and false matches of the duplicate search on reposts: edited copies of real videos.

The search compares fingerprints, which are videos reduced to 8x8 grayscale frames, and verifies matches with
the dancer's track of keypoints. Of a removed video, only the fingerprint remains.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.common import measure_cost, report_metric
from benchmarks.repost_videos import Video, iter_choreography_videos, iter_footage_videos, measure_videos
from curation.measure.measurements import FINGERPRINT_SIDE, DancerTrack, read_arrays, read_dancer_track
from curation.select.duplicates.match import DuplicateMatch
from curation.select.duplicates.search import find_duplicate_matches
from tiktok3k.cli import run_command
from tiktok3k.dataset.layout import DatasetDirectory

MAX_TIME_ERROR_S = 0.25
"""A match is false if either of its ends maps to a time that is farther than this from the ground truth."""
MIN_COVERAGE = 0.5
"""A repost counts as found if correct matches with its original cover this fraction of it."""


def main(
    footage_directory: Path,
    output_directory: Path,
    repost_count: int = 14,
    choreography_count: int = 2,
    distractor_count: int = 0,
    seed: int = 0,
) -> None:
    """Search among excerpts of real videos, random reposts of them, and synthetic hard negatives.

    Args:
        footage_directory: Videos of distinct footage. Those named `dance_*` are reposted.
        output_directory: For the derived videos and their measurements, which a rerun reuses.
        repost_count: Reposts per dance.
        choreography_count: Synthetic choreographies, each by six dancers on two backgrounds.
        distractor_count: Unrelated fingerprints to add, which shows the effect of a large index.
        seed: Selects the transforms and the choreographies.
    """
    video_directory = output_directory / "videos"
    video_directory.mkdir(parents=True, exist_ok=True)
    dataset = DatasetDirectory.ensure_dataset(output_directory / "dataset")
    footage = list(iter_footage_videos(footage_directory, repost_count, seed))
    synthetic = list(iter_choreography_videos(video_directory, choreography_count, seed))
    measure_videos(dataset, footage + synthetic, video_directory)
    videos = {video.source_id: video for video in footage + synthetic}
    fingerprints = {name: read_arrays(dataset, name, ["fingerprint"])["fingerprint"] for name in videos}
    excerpts = [fingerprints[video.source_id] for video in footage if not video.original]
    print(f"{len(excerpts)} excerpts, {len(footage) - len(excerpts)} reposts, {len(synthetic)} synthetic")
    fingerprints |= generate_distractors(excerpts, distractor_count, np.random.default_rng(seed))

    tracks = defaultdict(DancerTrack, {name: read_dancer_track(dataset, name) for name in videos})
    print("With all tracks:")
    evaluate_search(videos, fingerprints, tracks.__getitem__)
    print("With the excerpts of real videos removed, so that only their fingerprints remain:")
    tracks.update({video.source_id: DancerTrack() for video in footage if not video.original})
    evaluate_search(videos, fingerprints, tracks.__getitem__)


def generate_distractors(
    fingerprints: Sequence[np.ndarray], distractor_count: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return copies of `fingerprints` with random Fourier phases for each principal component.

    Each copy has the background, the spatial covariance and the temporal spectrum of a real video.
    """
    models = []
    for fingerprint in fingerprints:
        frames = fingerprint.reshape(-1, FINGERPRINT_SIDE**2).astype(np.float32)
        background = frames.mean(0)
        components = np.linalg.svd(frames - background, full_matrices=False).Vh
        scores = (frames - background) @ components.T
        # Appending the reversed signal avoids a step at the period's boundary.
        models.append((background, components, np.fft.rfft(np.vstack([scores, scores[::-1]]), axis=0)))
    distractors = {}
    for index in range(distractor_count):
        background, components, spectrum = models[index % len(models)]
        scores = np.fft.irfft(spectrum * np.exp(2j * np.pi * random.random(spectrum.shape)), axis=0)
        frames = background + scores[: len(scores) // 2] @ components
        distractors[f"distractor{index}"] = frames.reshape(-1, FINGERPRINT_SIDE, FINGERPRINT_SIDE).astype(
            np.float16
        )
    return distractors


def evaluate_search(
    videos: Mapping[str, Video],
    fingerprints: Mapping[str, np.ndarray],
    read_track: Callable[[str], DancerTrack],
) -> None:
    """Search `fingerprints`, and report recall and false matches against the ground truth in `videos`."""
    matches: list[DuplicateMatch] = []
    cost = measure_cost(
        lambda: matches.extend(
            find_duplicate_matches(list(fingerprints), list(fingerprints.values()), read_track)
        )
    )
    covered_s: dict[tuple[str, str], float] = defaultdict(float)
    false_count = replaced_background_count = 0
    for match in matches:
        if is_correct_match(match, videos):
            covered_s[match.first, match.second] += match.end_s - match.start_s
        elif is_same_performance(match, videos):
            replaced_background_count += 1
        else:
            false_count += 1
            names = [
                videos[name].path.name if name in videos else name for name in (match.first, match.second)
            ]
            print(f"  false match: {' and '.join(names)}, {match}")
    reposts = [video for video in videos.values() if video.original]
    found_count = 0
    for video in reposts:
        if covered_s[video.original.source_id, video.source_id] >= MIN_COVERAGE * video.duration_s:
            found_count += 1
        else:
            print(f"  missed: {video.path.name} from {video.start_s:.1f} s, {video.transform}")
    report_metric(
        f"Reposts found, {found_count} of {len(reposts)}",
        100 * found_count / len(reposts),
        min_value=95,
        unit="%",
    )
    report_metric(f"False matches, of {len(matches)}", false_count, max_value=0)
    report_metric("Matches of one synthetic performance on two backgrounds", replaced_background_count)
    report_metric(f"Search in {len(fingerprints)} videos", cost.cpu_s, unit=" s")


def is_same_performance(match: DuplicateMatch, videos: Mapping[str, Video]) -> bool:
    """Return whether both videos show the same synthetic dancer and choreography."""
    first, second = videos.get(match.first), videos.get(match.second)
    return bool(first and second and first.performance and first.performance == second.performance)


def is_correct_match(match: DuplicateMatch, videos: Mapping[str, Video]) -> bool:
    """Return whether both ends of `match` map to the same times of one original file."""
    first, second = videos.get(match.first), videos.get(match.second)
    if not first or not second or first.path != second.path:
        return False
    return all(
        abs(first.map_to_file_time(time_s) - second.map_to_file_time(match.map_time(time_s)))
        <= MAX_TIME_ERROR_S
        for time_s in (match.start_s, match.end_s)
    )


if __name__ == "__main__":
    run_command("python -m benchmarks.reposts", main)
