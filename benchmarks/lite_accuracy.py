"""Compares the CPU-only `lite` annotator with DensePose's person masks and COCO's labeled keypoints."""

import json
from pathlib import Path

import cv2
import numpy as np

from annotate.annotators.lite import LiteAnnotator
from benchmarks.common import report_metric
from tiktok3k.body.keypoints import FLIP_INDICES, INDEX
from tiktok3k.body.layouts import COCO_BODY
from tiktok3k.cli import run_command
from tiktok3k.models.download import fetch_pose_model
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.reader import VideoReader
from tiktok3k.vision.subject_locator import SubjectLocator
from training.animate.image_io import read_image

_FOREGROUND_THRESHOLD = 30
"""A DensePose pixel is foreground if a uint8 channel differs from the corner pixel by more than this."""
_PREVIEW_FRAME_STRIDE = 60
_MIN_LABELED_KEYPOINT_COUNT = 10
_RED_BGR, _BLUE_BGR = (0, 0, 255), (255, 0, 0)


def main(video: Path, densepose: Path, coco: Path, preview: Path | None = None) -> None:
    """Report the mask IoU, and how often left and right keypoints are assigned correctly.

    Args:
        video: A video of one person.
        densepose: The DensePose rendering of that video, on a uniform background.
        coco: A COCO keypoint JSON file, in the directory of its images.
        preview: An image to write, with pixels only in lite's mask in red and only in DensePose's in blue.
    """
    annotator = LiteAnnotator(fetch_pose_model(), ["seg"])
    _evaluate_masks(annotator, video, densepose, preview)
    _evaluate_keypoint_sides(annotator, coco)


def _evaluate_masks(annotator: LiteAnnotator, video: Path, densepose: Path, preview: Path | None) -> None:
    clip = SubjectLocator().locate_in_video(video)
    ious, recalls, preview_frames = [], [], []
    with VideoReader(densepose) as reader:
        frames = zip(
            annotator(clip.iter_frames(), clip.interpolate_boxes()), reader.iter_frames(), strict=False
        )
        for index, ((image, annotations), densepose_frame) in enumerate(frames):
            colors = densepose_frame.to_rgb(clip.size).astype(int)
            predicted = annotations.seg > 0
            expected = np.abs(colors - colors[0, 0]).max(-1) > _FOREGROUND_THRESHOLD
            intersection = (predicted & expected).sum()
            ious.append(intersection / (predicted | expected).sum())
            recalls.append(intersection / expected.sum())
            if index % _PREVIEW_FRAME_STRIDE == 0:
                highlight = np.where(predicted[..., None], _RED_BGR, _BLUE_BGR)
                preview_frames.append(
                    np.where((predicted != expected)[..., None], highlight, image.rgb[..., ::-1])
                )
    report_metric("Mask IoU", np.mean(ious), min_value=0.85)
    report_metric("Mask recall", np.mean(recalls))
    if preview:
        cv2.imwrite(str(preview), np.hstack(preview_frames)[::2, ::2].astype(np.uint8))


def _evaluate_keypoint_sides(annotator: LiteAnnotator, coco: Path) -> None:
    """Count the people whose keypoint error is lower as predicted than with left and right swapped."""
    labels = json.loads(coco.read_text())
    file_names = {image["id"]: image["file_name"] for image in labels["images"]}
    body_indices = [INDEX[name] for name in COCO_BODY]
    is_correct = []
    for person in labels["annotations"]:
        expected = np.reshape(person["keypoints"], (-1, 3))
        expected_xy, is_labeled = expected[:, :2], expected[:, 2] > 0
        if is_labeled.sum() < _MIN_LABELED_KEYPOINT_COUNT:
            continue
        x, y, width, height = person["bbox"]
        image = YuvImage.from_rgb(read_image(coco.with_name(file_names[person["image_id"]])))
        _, annotations = next(annotator([image], np.array([[x, y, x + width, y + height]])))
        label = f"person {person['id']}, {height:.0f} px high"
        if not annotations.skeleton.any():
            print(f"{label}: not detected")
            continue
        error_px, swapped_error_px = (
            np.linalg.norm(annotations.skeleton[indices, :2] - expected_xy, axis=1)[is_labeled].mean()
            for indices in (body_indices, FLIP_INDICES[body_indices])
        )
        print(f"{label}: error {error_px:.1f} px, {swapped_error_px:.1f} px with left and right swapped")
        is_correct.append(error_px < swapped_error_px)
    report_metric(
        f"Correct left and right, of {len(is_correct)} detected", sum(is_correct), min_value=len(is_correct)
    )


if __name__ == "__main__":
    run_command("python -m benchmarks.lite_accuracy", main)
