import json
import os
import shutil

import numpy as np
import pytest
import torch

import tiktok3k
from annotate.annotators.lite import LiteAnnotator
from annotate.config import AnnotationSpec
from annotate.quality import BODY_KEYPOINT_INDICES
from tests.app.in_process import run_in_process
from tests.support import (
    FPS,
    compute_psnr,
    create_solo_scene,
    kill_when,
    read_clip_rows,
    read_samples,
    render_dance_frames,
    run_cli,
)
from tiktok3k.models.download import fetch_pose_model
from tiktok3k.storage.hashing import compute_short_hash
from tiktok3k.video.frame import YuvImage


def test_lite_samples_match_the_ground_truth(annotated_dataset):
    clip = read_clip_rows(annotated_dataset)[0]
    sample = read_samples(annotated_dataset)[clip["clip_id"]]
    metadata, arrays = json.loads(sample["json"]), tiktok3k.decode(sample)
    assert {len(array) for array in arrays.values()} == {clip["frames"]} == {metadata["frames"]}
    assert (metadata["split"], metadata["provenance"]["creator"], metadata["annotator"]["name"]) == (
        "train",
        "ann_dances",
        "lite",
    )
    for index in (0, 50, 119):
        rgb, expected = create_solo_scene(1).render_ground_truth(index / FPS)
        assert compute_psnr(arrays["rgb"][index], rgb) > max(
            35, 3 + compute_psnr(arrays["rgb"][index], render_dance_frames(1)[index - 1])
        )
        assert (
            np.linalg.norm(
                (arrays["skeleton"][index] - expected.skeleton)[BODY_KEYPOINT_INDICES, :2], axis=1
            ).mean()
            < 8
        )
        body, overlap = expected.seg > 0, (expected.seg > 0) & (arrays["seg"][index] > 0)
        assert overlap.sum() > 0.8 * (body | (arrays["seg"][index] > 0)).sum()
        assert (arrays["seg"][index] == expected.seg)[overlap].mean() > 0.75
        assert (arrays["normal"][index] * (expected.normal / 127.5 - 1)).sum(-1)[overlap].mean() > 0.75


def test_lite_recovers_after_blank_frames():
    frames = [
        *render_dance_frames(1)[:3],
        *[np.zeros_like(render_dance_frames(1)[0])] * 2,
        np.roll(render_dance_frames(1)[6], 90, 1),
    ]
    boxes = np.array([[60, 170, 300, 550]] * 5 + [[150, 170, 360, 550]])
    annotations = [
        maps for _, maps in LiteAnnotator(fetch_pose_model(), ["seg"])(map(YuvImage.from_rgb, frames), boxes)
    ]
    assert [bool(maps.seg.any()) for maps in annotations] == [True] * 3 + [False] * 2 + [True]
    assert annotations[-1].skeleton[0, 0] == pytest.approx(
        create_solo_scene(1).render_ground_truth(6 / FPS)[1].skeleton[0, 0] + 90, abs=8
    )


def test_annotate_resumes_to_the_same_samples_after_a_kill(ingested_dataset_copy, annotated_dataset):
    kill_when(
        lambda: list(ingested_dataset_copy.glob("annotations/*.zip")),
        "annotate",
        ingested_dataset_copy,
        "--annotator",
        "lite",
    )
    kill_when(lambda: list(ingested_dataset_copy.glob("shards/.*.tmp")), "annotate", ingested_dataset_copy)
    run_cli("annotate", ingested_dataset_copy)
    assert read_samples(ingested_dataset_copy) == read_samples(annotated_dataset)
    assert not [*ingested_dataset_copy.rglob("*.tmp"), *ingested_dataset_copy.glob("annotations/*.zip")]


def test_annotate_repacks_reselected_clips_without_inference(manifest, dataset, annotated_dataset):
    run_in_process("select", dataset, "--min-seconds", 4.8)
    run_in_process("annotate", dataset)
    assert len(read_samples(dataset)) == 1
    edited_manifest = shutil.copytree(manifest.parent, dataset.parent / "videos") / "manifest.csv"
    edited_manifest.write_text(edited_manifest.read_text().replace(",val,", ",test,"))
    run_in_process("ingest", edited_manifest, "--dataset", dataset, "--min-seconds", 4, "--resplit")
    assert " ray\n" not in run_cli("annotate", dataset, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    assert {path.name[:4] for path in dataset.glob("shards/*.tar")} == {"trai", "test"}
    assert {index: s["rgb.mp4"] for index, s in read_samples(dataset).items()} == {
        index: s["rgb.mp4"] for index, s in read_samples(annotated_dataset).items()
    }


def test_annotate_applies_limit_and_map_subset(ingested_dataset_copy):
    assert "3 clips of 324 frames" in run_in_process("annotate", ingested_dataset_copy, "--dry-run")
    assert "Preview: " in run_cli(
        "annotate",
        ingested_dataset_copy,
        "--annotator",
        "lite",
        "--maps",
        "skeleton",
        "--limit",
        1,
        "--max-height",
        320,
    )
    [sample] = read_samples(ingested_dataset_copy).values()
    assert {name: array.shape for name, array in tiktok3k.decode(sample).items()} == {
        "rgb": (120, 320, 180, 3),
        "skeleton": (120, 308, 3),
    }
    item = tiktok3k.ClipStream(ingested_dataset_copy, size=(320, 180)).get_sample(0)
    assert (bool(item["skeleton"].any()), bool(item["depth"].any())) == (True, False)
    assert "still to annotate" in run_in_process(
        "train",
        ingested_dataset_copy,
        "--out",
        ingested_dataset_copy / "run",
        "--preset",
        "tiny",
        expected_status=1,
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_missing_gpu_error_lists_alternatives(ingested_dataset_copy):
    output = run_in_process("annotate", ingested_dataset_copy, expected_status=1)
    assert "--annotator lite" in output
    assert "--device cpu" in output


def test_annotate_refuses_a_second_annotator(dataset):
    assert "one annotator's output" in run_in_process(
        "annotate", dataset, "--annotator", "sapiens2", expected_status=1
    )


def test_spec_hash_is_pinned():
    """It is part of every sample key, so a change would discard all annotations."""
    assert compute_short_hash(AnnotationSpec().to_dict()) == "5df0db502003d173"


def test_max_height_allows_full_hd_portrait_frames():
    assert AnnotationSpec(max_height=1920).max_height == 1920
    with pytest.raises(tiktok3k.Tiktok3kError, match="--max-height must be from 64 to 1920, got 1921"):
        AnnotationSpec(max_height=1921)
