"""`tiktok3k export`."""

import csv
import json
import shutil
from unittest.mock import patch

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import tiktok3k
from curation.select.rules import SelectionRules
from tests.app.fake_workers import write_synthetic_samples
from tests.app.helpers import find_residual_files, reject_clip
from tests.support import (
    SYNTHETIC_FLAGS,
    compute_psnr,
    read_clip_rows,
    read_samples,
    read_source_rows,
    render_dance_frames,
    run_cli,
)
from tiktok3k.body.dwpose import draw_dwpose
from tiktok3k.body.keypoints import INDEX
from tiktok3k.dataset.tables import read_table, write_table
from tiktok3k.errors import Tiktok3kError
from tiktok3k.shards.decoding import load_array
from tiktok3k.shards.sample_reader import SampleReader
from tiktok3k.video.reader import VideoReader
from tiktok3k_app.api import run_command
from tiktok3k_app.commands.select import run_select
from tiktok3k_app.export.command import run_export
from tiktok3k_app.report.command import run_report


@pytest.fixture(scope="module")
def val_clip(annotated_dataset):
    """The clip id and the keypoints of the only clip of the `val` split."""
    clip_id = read_clip_rows(annotated_dataset)[2]["clip_id"]
    return clip_id, load_array(read_samples(annotated_dataset)[clip_id]["skeleton.npy"])


def read_table_rows(output_directory):
    return list(csv.DictReader((output_directory / "metadata.csv").read_text().splitlines()))


def read_video_frames(path):
    with VideoReader(path) as reader:
        return [frame.to_rgb() for frame in reader.iter_frames()]


def resize_image(image, width, height):
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def load_rows(directory, tmp_path, streaming):
    """Return the rows by split that `datasets` loads by the card in `directory`."""
    import datasets

    with patch.object(datasets.config, "HF_HUB_OFFLINE", True):
        splits = datasets.load_dataset(str(directory), cache_dir=tmp_path / "cache", streaming=streaming)
    return {split: list(rows) for split, rows in splits.items()}


def test_release_rebuilds_the_same_clips_and_reports_changed_sources(dataset, tmp_path):
    run_select(dataset, rules=SelectionRules(min_seconds=1, max_seconds=3))
    run_export(dataset, format="release", out=tmp_path / "release")
    rows = list(csv.DictReader((release := tmp_path / "release/manifest.csv").read_text().splitlines()))
    assert rows[0]["caption"].startswith("'=1+1")
    (rebuilt := tmp_path / "rebuilt").mkdir()
    shutil.copy(dataset / "dataset.json", rebuilt)
    shutil.copytree(dataset / "measurements", rebuilt / "measurements")
    run_cli("ingest", release, "--dataset", rebuilt)
    columns = ("clip_id", "frames", "split", "width", "crop_x")
    assert [[clip[column] for column in columns] for clip in read_clip_rows(rebuilt, kept=True)] == [
        [clip[column] for column in columns] for clip in read_clip_rows(dataset, kept=True)
    ]
    assert (len(rows), read_source_rows(rebuilt)[0]["caption"][:4]) == (
        len(read_clip_rows(dataset, kept=True)),
        "=1+1",
    )
    release.write_text(
        release.read_text().replace(rows[0]["sha256"], "0" * 64).replace("third.mp4", "gone.mp4")
    )
    output = run_cli("ingest", release, "--dataset", rebuilt)
    assert "has changed since the release" in output
    assert "there is no file" in output


def test_clips_are_cut_from_the_source(ingested_dataset_copy, tmp_path):
    run_export(ingested_dataset_copy, out=tmp_path / "export", split="val")
    [row] = read_table_rows(tmp_path / "export")
    frames = read_video_frames(tmp_path / "export" / row["file_name"])
    assert len(frames) == 96
    assert compute_psnr(frames[95], render_dance_frames(3)[95]) > 35


def test_clip_windows_have_the_frame_rate_length_and_bucket(ingested_dataset_copy, tmp_path, capsys):
    flags = {"fps": 8, "frames": 13, "buckets": "160x90,90x160"}
    run_export(ingested_dataset_copy, out=tmp_path / "export", split="val", **flags)
    assert "Wrote 2 windows of 1 clip" in capsys.readouterr().out
    rows = read_table_rows(tmp_path / "export")
    assert [(row["start_frame"], row["frames"], row["width"]) for row in rows] == [
        ("0", "13", "90"),
        ("39", "13", "90"),
    ]
    source_frames = np.stack([resize_image(frame, 90, 160) for frame in render_dance_frames(3)[:96]])
    with av.open(tmp_path / "export" / rows[1]["file_name"]) as container:
        assert container.streams.video[0].average_rate == 8
    frames = read_video_frames(tmp_path / "export" / rows[1]["file_name"])
    nearest_indices = [
        np.square(source_frames - frame.astype(np.float32)).mean((1, 2, 3)).argmin() for frame in frames[:3]
    ]
    assert (len(frames), nearest_indices) == (13, [39, 42, 45])


def test_wan_animate_files_agree_with_each_other(dataset, tmp_path):
    run_export(
        dataset, format="wan-animate", out=(export := tmp_path / "export"), where="studio = 'north'", fps=1
    )
    [row] = read_table_rows(export)
    assert row["prompt"].startswith("'=1+1")
    directory = (export / row["video"]).parent
    video, pose, face, background, mask = (
        np.stack(read_video_frames(directory / f"{name}.mp4"))
        for name in ("video", "src_pose", "src_face", "src_bg", "src_mask")
    )
    assert video.shape == pose.shape == background.shape == mask.shape == (5, 640, 352, 3)
    assert face.shape == (5, 512, 512, 3)
    is_masked = mask[..., 0] > 127
    assert 0.1 < is_masked.mean() < 0.9
    assert background[is_masked].mean() < 1
    assert compute_psnr(background[~is_masked], video[~is_masked]) > 32
    assert is_masked[pose.max(-1) > 64].mean() > 0.99
    reference = np.asarray(Image.open(directory / "src_ref.png"))
    assert max(compute_psnr(reference, frame) for frame in video) > 35


def test_diffsynth_prompt_is_the_caption_of_the_manifest_or_a_generated_one(dataset, tmp_path, caplog):
    flags = {"format": "diffsynth", "fps": 1, "buckets": "64x48"}
    run_export(dataset, out=tmp_path / "train", where="creator = 'bo_moves'", **flags)
    assert [row["prompt"] for row in read_table_rows(tmp_path / "train")] == ["a slow sway"]
    assert not caplog.text
    run_export(dataset, out=tmp_path / "val", split="val", **flags)
    [row] = read_table_rows(tmp_path / "val")
    assert row["prompt"].startswith("a person ")
    for column in ("video", "animate_pose_video", "control_video"):
        assert np.shape(read_video_frames(tmp_path / "val" / row[column])) == (4, 64, 48, 3)
    assert (tmp_path / "val" / row["reference_image"]).is_file()


def test_caption_column_of_the_catalog_is_the_prompt(dataset, tmp_path):
    table, metadata = read_table(path := dataset / "catalog/clips.parquet")
    table = table.select([name for name in table.column_names if name != "caption"])
    write_table(path, table.append_column("caption", [["a generated caption"] * len(table)]), metadata)
    run_export(dataset, format="diffsynth", out=tmp_path / "export", split="val", fps=1, buckets="32x32")
    assert [row["prompt"] for row in read_table_rows(tmp_path / "export")] == ["a generated caption"]


def test_champ_has_every_map_and_a_box_per_frame(dataset, val_clip, tmp_path):
    clip_id, keypoints = val_clip
    run_export(dataset, format="champ", out=tmp_path / "export", split="val", fps=1)
    directory = tmp_path / "export/clips" / clip_id
    file_counts = {path.name: len(list(path.iterdir())) for path in directory.glob("*/")}
    assert file_counts == dict.fromkeys(("images", "depth", "normal", "semantic_map", "dwpose", "mask"), 4)
    boxes = json.loads((directory / "human_bbox.json").read_text())
    assert boxes == [list(Image.open(path).getbbox()) for path in sorted(directory.glob("mask/*"))]
    expected_pose = draw_dwpose(keypoints[48], np.zeros((640, 360, 3), np.uint8))
    np.testing.assert_array_equal(Image.open(directory / "dwpose/0002.png"), expected_pose)


def test_openpose_has_a_file_per_frame(dataset, val_clip, tmp_path):
    clip_id, keypoints = val_clip
    run_export(dataset, format="openpose", out=tmp_path / "export", split="val")
    paths = sorted((tmp_path / "export/clips" / clip_id).iterdir())
    [person] = json.loads(paths[5].read_text())["people"]
    points = np.reshape(person["pose_keypoints_2d"], (18, 3))
    assert len(paths) == 96
    np.testing.assert_allclose(points[7], keypoints[5, INDEX["left_wrist"]], atol=0.01)
    np.testing.assert_allclose(points[1, :2], points[[2, 5], :2].mean(0), atol=0.02)


def test_pycocotools_loads_and_scores_the_coco_export(dataset, val_clip, tmp_path):
    clip_id, keypoints = val_clip
    run_export(dataset, format="coco", out=(export := tmp_path / "export"), fps=2, buckets="320x180")
    coco = COCO(export / "annotations/person_keypoints_train.json")
    assert len(coco.imgs) == len(coco.anns) == 10 + 9
    for image in coco.imgs.values():
        assert Image.open(export / image["file_name"]).size == (image["width"], image["height"]) == (180, 320)
    predictions = [
        {"score": 1, **{key: annotation[key] for key in ("image_id", "category_id", "keypoints")}}
        for annotation in coco.anns.values()
    ]
    evaluation = COCOeval(coco, coco.loadRes(predictions), "keypoints")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)

    [annotation] = COCO(export / f"clips/{clip_id}.json").imgToAnns[3]
    expected_wrist = pytest.approx((keypoints[36, INDEX["left_wrist"], :2] / 2 - 0.25).tolist(), abs=0.01)
    assert annotation["keypoints"][27:29] == annotation["lefthand_kpts"][:2] == expected_wrist


@pytest.mark.parametrize("streaming", [False, True])
def test_datasets_loads_the_huggingface_export(dataset, val_clip, tmp_path, streaming):
    run_export(dataset, format="huggingface", out=(export := tmp_path / "export"))
    splits = load_rows(export, tmp_path, streaming)
    assert {split: len(rows) for split, rows in splits.items()} == {"train": 2, "validation": 1}
    # Only one of the three has the custom column `studio`.
    assert {row["json"]["provenance"].get("studio") for row in splits["train"]} == {"north", None}
    assert "a slow sway" in {row["json"]["caption"] for row in splits["train"]}
    arrays = tiktok3k.decode(splits["validation"][0])
    np.testing.assert_array_equal(arrays["skeleton"], val_clip[1])
    assert arrays["rgb"].shape == arrays["normal"].shape == (96, 640, 360, 3)
    assert not any(b"first.mp4" in path.read_bytes() for path in export.rglob("*") if path.is_file())


def test_datasets_loads_the_shards_by_the_card_of_report(dataset, val_clip, tmp_path):
    run_report(dataset, out=dataset)
    splits = load_rows(dataset, tmp_path, streaming=True)
    assert len(splits["train"]) == 2
    [row] = splits["validation"]
    assert (row["__key__"], row["rgb.mp4"]) == (val_clip[0], read_samples(dataset)[val_clip[0]]["rgb.mp4"])


def test_edited_card_outlasts_a_removal(dataset, tmp_path):
    run_export(dataset, format="huggingface", out=(export := tmp_path / "export"))
    (export / "README.md").write_text("edited")
    reject_clip(dataset, read_clip_rows(dataset)[0], "other")
    run_export(dataset, format="huggingface", out=export)
    assert ((export / "README.md").read_text(), len(list(export.glob("clips/*")))) == ("edited", 2)


def test_remove_finds_every_file_of_windowed_and_merged_exports(dataset, tmp_path):
    clip, other_clip, _ = read_clip_rows(dataset, kept=True)
    coco_flags = {
        "format": "coco",
        "out": tmp_path / "exports/coco",
        "fps": 1,
        "frames": 2,
        "buckets": "32x32",
    }
    run_export(dataset, **coco_flags)
    run_export(dataset, format="huggingface", out=tmp_path / "exports/huggingface")
    run_command("remove", dataset, clip=clip["clip_id"], yes=True)
    assert find_residual_files(tmp_path / "exports", clip, "ann_dances") == []
    assert not list(tmp_path.glob(f"exports/**/{clip['clip_id']}*"))
    run_export(dataset, **coco_flags)
    images = COCO(tmp_path / "exports/coco/annotations/person_keypoints_train.json").imgs.values()
    assert {image["file_name"].split("/")[1] for image in images} == {
        f"{other_clip['clip_id']}_{index:03d}" for index in range(2)
    }


def test_annotation_set_and_snapshot_select_samples_and_clips(dataset, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("annotate.jobs.runner.annotate_clips", write_synthetic_samples)
    first, second, third = read_clip_rows(dataset, kept=True)
    run_command("annotate", dataset, name="small", annotator="lite", max_height=96)
    run_command("snapshot", dataset, "paper")
    run_select(dataset, rules=SelectionRules(min_seconds=4.2))  # it drops the third clip from the catalog
    reject_clip(dataset, second, "other")
    flags = {"format": "openpose", "out": tmp_path / "export", "snapshot": "paper", "fps": 1}
    run_export(dataset, annotations="small", **flags)
    rows = read_table_rows(tmp_path / "export")
    assert [row["clip_id"] for row in rows] == [first["clip_id"], third["clip_id"]]
    assert all(int(row["height"]) <= 96 for row in rows)
    assert "the snapshot paper lacks 1 of its 3 clips" in caplog.text
    with pytest.raises(Tiktok3kError, match="holds an export with --annotations 'small'"):
        run_export(dataset, **flags)


def test_other_options_need_overwrite(dataset, tmp_path):
    flags = {"format": "openpose", "out": tmp_path / "export", "split": "val"}
    run_export(dataset, fps=1, **flags)
    with pytest.raises(Tiktok3kError, match=r"holds an export with --fps 1\.0 and no --frames"):
        run_export(dataset, frames=50, **flags)
    run_export(dataset, fps=2, overwrite=True, **flags)
    assert len(list(tmp_path.glob("export/clips/*/*"))) == 8


def test_short_clips_are_reported(dataset, tmp_path, caplog):
    run_export(dataset, format="openpose", out=tmp_path / "export", fps=2, frames=10)
    assert len(read_table_rows(tmp_path / "export")) == 1
    assert "skipped 2 clips shorter than --frames 10" in caplog.text


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ({"fps": 0}, "--fps must be between 1 and 120, got 0"),
        ({"fps": float("nan")}, "--fps .* got nan"),
        ({"frames": 0}, "--frames must be at least 1, got 0"),
        ({"frames": 500}, "no kept clips as long as --frames 500"),
        ({"workers": 0}, "--workers must be at least 1, got 0"),
        ({"buckets": "tall"}, "buckets must be .* got 'tall'"),
        ({"buckets": "65x48"}, "multiples of 2"),
        ({"format": "wan-animate", "buckets": "360x640"}, "multiples of 16 .* got 360x640"),
        ({"format": "release", "fps": 16}, "--format release does not take --fps"),
        ({"format": "coco", "weight_by_confidence": True}, "does not take --weight-by-confidence"),
        ({"where": "fps > 100"}, "no kept clips that match --where 'fps > 100'"),
        ({"where": "speed > 1"}, "The columns are: clip_id, .*studio"),
        ({"annotations": "sapiens"}, "no annotation set 'sapiens'"),
        ({"snapshot": "paper"}, "no snapshot 'paper'"),
    ],
)
def test_invalid_flags_write_nothing(annotated_dataset, tmp_path, flags, expected_message):
    with pytest.raises(Tiktok3kError, match=expected_message):
        run_export(annotated_dataset, out=tmp_path / "export", **flags)
    assert not (tmp_path / "export").exists()


def test_image_sequence_is_exported_and_disco_test_video_gets_the_test_split(tmp_path):
    for name in ("images", "masks"):
        (directory := tmp_path / "TikTok/00337" / name).mkdir(parents=True)
        for frame_number, frame in enumerate(render_dance_frames(1)[: 66 if name == "images" else 20], 1):
            Image.fromarray(frame).save(directory / f"{frame_number}.jpg", quality=95)
    run_cli(
        "ingest",
        tmp_path / "TikTok",
        "--dataset",
        dataset := tmp_path / "dataset",
        "--min-seconds",
        2,
        *SYNTHETIC_FLAGS,
    )
    [clip] = read_clip_rows(dataset)
    assert (clip["frames"], clip["fps"], clip["split"]) == (66, 30, "test")
    run_export(dataset, out=tmp_path / "out")
    with VideoReader(next(tmp_path.glob("out/clips/*"))) as reader:
        assert (
            compute_psnr([frame.to_rgb() for frame in reader.iter_frames()][10], render_dance_frames(1)[10])
            > 33
        )


def test_champ_omits_a_map_that_was_not_annotated(dataset, val_clip, tmp_path):
    with patch.object(SampleReader, "has_video", lambda _, name: name in ("rgb", "seg")):
        run_export(dataset, format="champ", out=tmp_path / "export", split="val", fps=1, buckets="32x32")
    names = {path.name for path in (tmp_path / "export/clips" / val_clip[0]).glob("*/")}
    assert names == {"images", "dwpose", "semantic_map", "mask"}
