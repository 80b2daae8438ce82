"""A chart of the joint score over time, and a side-by-side video of two aligned clips.

The joint score is the similarity of two dancers' joint positions. Frames are paired at equal times (`raw`),
with a constant lag (`shifted`), or by dynamic time warping (`warped`).
"""

from pathlib import Path

import cv2
import numpy as np

from tiktok3k.body.visualization import draw_skeleton
from tiktok3k.sequences import find_true_runs
from tiktok3k.storage.atomic import write_atomically
from tiktok3k.video.writer import VideoWriter
from training.match.align import Alignment
from training.match.pose_sequences import PoseSequence

_PAIRING_COLORS = {"raw": "#9ca3af", "shifted": "#2563eb", "warped": "#16a34a"}
_PLOT_LEFT, _PLOT_RIGHT, _PLOT_BOTTOM, _PLOT_HEIGHT = 40, 780, 220, 200
_LEGEND_Y, _LEGEND_SPACING = 244, 170
_PANEL_HEIGHT = 480
_SCORE_BAR_HEIGHT, _SCORE_BAR_COLOR = 10, (22, 163, 74)


def write_chart(path: Path, alignment: Alignment, fps: float) -> None:
    """Write an SVG chart of the per-frame joint score, with one line for each pairing of frames."""
    elements = ['<rect width="800" height="256" fill="white"/>']
    for percent in (0, 50, 100):
        y = _PLOT_BOTTOM - _PLOT_HEIGHT * percent // 100
        elements.append(f'<path d="M{_PLOT_LEFT} {y}H{_PLOT_RIGHT}" stroke="#e5e7eb"/>')
        elements.append(f'<text x="4" y="{y + 4}">{percent}%</text>')
    frame_count = len(alignment.paths["raw"].frame_indices)
    x_values = _PLOT_LEFT + (_PLOT_RIGHT - _PLOT_LEFT) * np.arange(frame_count) / frame_count
    for pairing_index, (pairing, alignment_path) in enumerate(alignment.paths.items()):
        color, y_values = _PAIRING_COLORS[pairing], _PLOT_BOTTOM - _PLOT_HEIGHT * alignment_path.joint_scores
        for start, end in find_true_runs(np.isfinite(y_values)):
            points = " ".join(f"{x_values[index]:.1f},{y_values[index]:.1f}" for index in range(start, end))
            elements.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="1.5"/>')
        label = f"joint, {pairing}: {alignment.scores['joint'][pairing]:.0%}"
        label_x = _PLOT_LEFT + _LEGEND_SPACING * pairing_index
        elements.append(f'<text x="{label_x}" y="{_LEGEND_Y}" fill="{color}">{label}</text>')
    elements.append(
        f'<text x="{_PLOT_RIGHT}" y="{_LEGEND_Y}" text-anchor="end">{frame_count / fps:.1f} s</text>'
    )
    header = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 256" style="font: 12px sans-serif">'
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(f"{header}{''.join(elements)}</svg>")


def write_side_by_side(path: Path, first: PoseSequence, second: PoseSequence, alignment: Alignment) -> None:
    """Write both clips as one video, corrected for lag and mirroring, with a bar for the joint score."""
    resampled_indices, shifted = second.resample_indices(first.clip.fps), alignment.paths["shifted"]
    second_frames = enumerate(second.clip.iter_frames())
    second_index, second_frame = next(second_frames)
    with write_atomically(path) as temporary_path, VideoWriter(temporary_path, first.clip.fps) as writer:
        for frame, keypoints, matched_index, score in zip(
            first.clip.iter_frames(),
            first.keypoints,
            shifted.frame_indices,
            shifted.joint_scores,
            strict=True,
        ):
            if not 0 <= matched_index < len(resampled_indices):
                continue
            while second_index < resampled_indices[matched_index]:
                second_index, second_frame = next(second_frames)
            left = _render_panel(frame.rgb, keypoints)
            right = _render_panel(second_frame.rgb, second.keypoints[second_index])
            image = np.hstack([left, right[:, ::-1] if alignment.mirrored else right])
            image[-_SCORE_BAR_HEIGHT:, : round(np.nan_to_num(score) * image.shape[1])] = _SCORE_BAR_COLOR
            writer.write_frame(image)


def _render_panel(rgb: np.ndarray, keypoints: np.ndarray) -> np.ndarray:
    width = 2 * round(rgb.shape[1] * _PANEL_HEIGHT / len(rgb) / 2)
    return cv2.resize(
        draw_skeleton(keypoints, rgb.copy()), (width, _PANEL_HEIGHT), interpolation=cv2.INTER_AREA
    )
