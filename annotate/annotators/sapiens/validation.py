"""Validates the loaded weights on the target device, in a few seconds, before a long job starts.

This self-check compares Meta's Sapiens with transformers' own pre- and postprocessing, and with `lite`, an
approximate model whose left/right and axis conventions are known. An annotator is such a model, and its tasks
are `skeleton` (keypoints), `seg` (body parts), `depth` and `normal`.
"""

from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from annotate.annotators.base import Annotator
from annotate.annotators.sapiens.annotator import SapiensAnnotator
from annotate.annotators.sapiens.precision import ERROR_LIMITS, ERROR_UNITS, compute_prediction_error
from annotate.quality import BODY_KEYPOINT_INDICES, compute_depth_normal_consistency
from tiktok3k.body import keypoints, parts
from tiktok3k.body.annotations import FrameAnnotations
from tiktok3k.body.keypoints import CONFIDENCE_COLUMN, XY_COLUMNS
from tiktok3k.errors import require
from tiktok3k.video.frame import YuvImage
from tiktok3k.vision.boxes import BOTTOM_RIGHT, TOP_LEFT

AGREEMENT_THRESHOLD = 0.4
"""An agreement score, from -1 to 1, confirms a convention above this, and refutes it below its negative."""
_FATAL_ERROR_RATIO = 5
"""An error against transformers' processor above this multiple of `ERROR_LIMITS` raises."""
_MIN_SHARED_KEYPOINT_COUNT = 6
_MIN_MASK_IOU = 0.5
_PART_SIDE_PSEUDOCOUNT = 50
"""Added to the pixel count, so that a few pixels cannot give a strong score."""
_DEPTH_AGREEMENT_SCALE = 2
"""Multiplies the cosine between depth gradients and normals before the comparison with the threshold."""

_KEYPOINT_SIDES = "left and right of keypoints"
_PART_SIDES = "left and right of parts"
_DEPTH_DIRECTION = "direction of depth"
_NORMAL_AXES = [f"normal {axis} axis" for axis in "XYZ"]
_TASK_BY_CHECK = {
    _KEYPOINT_SIDES: "skeleton",
    _PART_SIDES: "seg",
    _DEPTH_DIRECTION: "depth",
    **dict.fromkeys(_NORMAL_AXES, "normal"),
}
_PART_SIDE_SIGNS = np.array([name.startswith("left") - name.startswith("right") for name in parts.NAMES])


def validate_outputs(
    sapiens: SapiensAnnotator, lite: Annotator, frames: Sequence[YuvImage], boxes: np.ndarray
) -> list[str]:
    """Compare left/right and axis conventions with `lite`. Return warnings, or raise if one is inverted."""
    actual = [annotations for _, annotations in sapiens(frames, boxes)]
    expected = [next(lite([frame], box[None]))[1] for frame, box in zip(frames, boxes, strict=True)]
    frame_scores = [_compute_agreement_scores(*pair) for pair in zip(actual, expected, strict=True)]
    warnings = []
    for check, task in _TASK_BY_CHECK.items():
        if task not in sapiens.networks:
            continue
        score = float(np.mean([scores.get(check, 0) for scores in frame_scores]))
        require(
            score > -AGREEMENT_THRESHOLD,
            f"self-check: the {check} is inverted relative to the lite annotator (agreement={score:.2f})",
        )
        if score < AGREEMENT_THRESHOLD:
            warnings.append(f"could not confirm the {check} (agreement={score:.2f})")
    return warnings


def compare_with_transformers_processor(
    sapiens: SapiensAnnotator, rgb: np.ndarray, box: np.ndarray
) -> list[str]:
    """Compare Sapiens2's pre- and postprocessing with transformers'. Return warnings, or raise."""
    warnings = []
    for task, error in compute_processor_errors(sapiens, rgb, box).items():
        message = f"{task} differs from transformers' processor by {error:.3g} {ERROR_UNITS[task]}"
        require(error <= _FATAL_ERROR_RATIO * ERROR_LIMITS[task], f"self-check: {message}")
        if error > ERROR_LIMITS[task]:
            warnings.append(message)
    return warnings


@torch.inference_mode()
def compute_processor_errors(sapiens: SapiensAnnotator, rgb: np.ndarray, box: np.ndarray) -> dict[str, float]:
    """Return each task's error against the same network inside transformers' own processor."""
    from transformers import Sapiens2ImageProcessor

    device, shapes, errors = sapiens.runtime.device, [rgb.shape[:2]], {}
    size = dict(zip(("height", "width"), sapiens.processor.size, strict=True))
    frames = torch.tensor(rgb, device=device).permute(2, 0, 1)[None].contiguous()
    boxes = torch.tensor(box, device=device).float()[None]
    xywh_boxes = [[[*box[TOP_LEFT].tolist(), *(box[BOTTOM_RIGHT] - box[TOP_LEFT]).tolist()]]]
    for task, network in sapiens.networks.items():
        reference = Sapiens2ImageProcessor(size=size, do_pad=task in ("depth", "normal"))
        inputs = reference(rgb, boxes=xywh_boxes if task == "skeleton" else None, device=device)
        output = network(torch.stack(list(inputs.pixel_values)).to(device)).float()
        outputs = SimpleNamespace(
            heatmaps=output, logits=output, normals=output, pointmaps=output, scales=None
        )
        actual = sapiens.processor.predict_task(task, network, frames, boxes)[0]
        if task == "skeleton":
            [[pose]] = reference.post_process_pose_estimation(outputs, boxes=xywh_boxes)
            expected = torch.column_stack([pose["keypoints"], pose["scores"]])
        elif task == "seg":
            [expected] = reference.post_process_semantic_segmentation(outputs, shapes)
        elif task == "normal":
            [normals] = reference.post_process_normal_estimation(outputs, source_sizes=shapes)
            expected = (normals["normals"].permute(1, 2, 0) + 1) * 127.5
        else:
            [result] = reference.post_process_pointmap_estimation(outputs, source_sizes=shapes)
            expected = result["pointmap"][0]
        errors[task] = compute_prediction_error(task, actual, expected.to(device)[None])
    return errors


def _compute_agreement_scores(actual: FrameAnnotations, expected: FrameAnnotations) -> dict[str, float]:
    """Return scores by check, omitting the checks for which the annotations overlap too little."""
    scores = {}
    actual_confidences, expected_confidences = (
        actual.skeleton[:, CONFIDENCE_COLUMN],
        expected.skeleton[:, CONFIDENCE_COLUMN],
    )
    shared_indices = [
        index
        for index in BODY_KEYPOINT_INDICES
        if min(actual_confidences[index], expected_confidences[index]) >= keypoints.MIN_CONFIDENCE
    ]
    if len(shared_indices) >= _MIN_SHARED_KEYPOINT_COUNT:
        error, flipped_error = (
            np.linalg.norm(
                actual.skeleton[shared_indices, XY_COLUMNS] - expected.skeleton[indices, XY_COLUMNS], axis=1
            ).mean()
            for indices in (shared_indices, keypoints.FLIP_INDICES[shared_indices])
        )
        scores[_KEYPOINT_SIDES] = (flipped_error - error) / (flipped_error + error + 1e-9)
    intersection, union = (actual.seg > 0) & (expected.seg > 0), (actual.seg > 0) | (expected.seg > 0)
    if intersection.sum() > _MIN_MASK_IOU * union.sum():
        signs = _PART_SIDE_SIGNS[actual.seg[intersection]] * _PART_SIDE_SIGNS[expected.seg[intersection]]
        scores[_PART_SIDES] = signs.sum() / (np.abs(signs).sum() + _PART_SIDE_PSEUDOCOUNT)
        # Depth increases toward the silhouette for any model, so gradients are compared, not values.
        scores[_DEPTH_DIRECTION] = _DEPTH_AGREEMENT_SCALE * compute_depth_normal_consistency(
            replace(expected, depth=actual.depth, seg=actual.seg * intersection)
        )
        # Normals are uint8, in which 127.5 encodes 0.
        normals = [annotations.normal[intersection] - 127.5 for annotations in (actual, expected)]
        norms = [np.linalg.norm(values, axis=0) for values in normals]
        scores.update(zip(_NORMAL_AXES, np.multiply(*normals).sum(0) / np.multiply(*norms), strict=True))
    return scores
