"""`tiktok3k match`: compares the poses of two dance videos, and finds static overlays, such as watermarks."""

from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING

from tiktok3k.storage.output_directory import OutputDirectory

if TYPE_CHECKING:
    from training.match.align import Alignment

_CHART_FILE, _VIDEO_FILE = "score.svg", "side_by_side.mp4"


def run_match(
    first: Path,
    second: Path | None = None,
    /,
    *,
    json: bool = False,
    out: Path | None = None,
    overwrite: bool = False,
) -> None:
    """Score the pose similarity of the second dance to the first.

    `joint` compares the positions of body joints, and `limb` the directions of arms and legs. Each is given
    for frames at equal times (`raw`), after removing a constant lag (`shifted`), and after also removing
    changes of tempo (`warped`).

    Args:
        first: A video, or a dataset's clip as DIR/CLIP_ID. Without SECOND, a video of two dances and a cut.
        second: The video or clip to compare with FIRST.
        json: Print JSON.
        out: The output directory for score.svg and side_by_side.mp4.
        overwrite: Replace files in --out that were edited, or that this command did not write.
    """
    if output := out and OutputDirectory(out, overwrite):
        output.require_replaceable([_CHART_FILE, _VIDEO_FILE])
    from training.match.align import align_sequences
    from training.match.pose_sequences import extract_pose_sequences
    from training.match.visualization import write_chart, write_side_by_side

    (reference, candidate), overlays = extract_pose_sequences(first, second)
    fps = reference.clip.fps
    alignment = align_sequences(
        reference.keypoints, candidate.keypoints[candidate.resample_indices(fps)], fps
    )
    if output:
        with output.write_entry(_CHART_FILE) as path:
            write_chart(path, alignment, fps)
        with output.write_entry(_VIDEO_FILE) as path:
            write_side_by_side(path, reference, candidate, alignment)
    cut_s = None if second else candidate.clip.start_s
    if json:
        print(dumps({**alignment.to_dict(), "cut_s": cut_s, "overlays": overlays}, indent=1))
    else:
        _print_summary(alignment, cut_s, overlays)


def _print_summary(
    alignment: "Alignment", cut_s: float | None, overlays: dict[str, list[list[float]]]
) -> None:
    from training.match.align import METHOD_DESCRIPTION

    if cut_s is not None:
        print(f"The second dance starts at {cut_s:.2f} s.")
    lag = f"{abs(alignment.lag_s):.2f} s {'ahead' if alignment.lag_s < 0 else 'behind'}"
    print(f"The second dance is {lag}, and {'' if alignment.mirrored else 'not '}mirrored.\n")
    print(f"{'':6}{'raw':>9}{'shifted':>9}{'warped':>9}")
    for name, scores in alignment.scores.items():
        print(f"{name:6}" + "".join(f"{score:9.1%}" for score in scores.values()))
    print("\nraw: at equal times; shifted: without the lag; warped: also without changes of tempo")
    print(METHOD_DESCRIPTION)
    for path, boxes in overlays.items():
        for box in boxes:
            edges = ", ".join(f"{edge:.0%}" for edge in box)
            print(f"Static overlay in {path}: left, top, right and bottom at {edges}")
