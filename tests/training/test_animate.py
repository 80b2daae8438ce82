"""The `animate` command, end to end with the tiny preset."""

from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image
from pillow_heif import register_heif_opener

from tests.support import (
    FPS,
    compute_psnr,
    count_frames,
    create_solo_scene,
    render_dance_frames,
    run_ffmpeg,
    skip_without_programs,
)
from tests.training.helpers import run_module
from tiktok3k.body.keypoints import INDEX
from tiktok3k.errors import Tiktok3kError
from tiktok3k.video.audio import AudioClip
from tiktok3k.video.geometry import Size
from training.animate.command import run_animate
from training.animate.image_io import read_image
from training.animate.retargeting import compute_retargeting_crop
from training.evaluation.directories import iter_video_frames
from training.model.sampling_config import SamplingConfig
from training.motion.command import run_train_motion
from training.trainer.run_directory import TrainingRun

EXIF_ORIENTATION_TAG = 0x0112


def render_reference_image():
    return render_dance_frames(2, 1 / FPS)[0]


@pytest.mark.parametrize("name", ["rotated.jpg", "transparent.png", "phone.heic", "16-bit.png"])
def test_read_image_handles_orientation_alpha_heic_and_16_bits(tmp_path, name):
    register_heif_opener()
    expected, exif = render_reference_image().copy(), Image.Exif()
    image = Image.fromarray(expected)
    if name == "rotated.jpg":
        image, exif[EXIF_ORIENTATION_TAG] = image.rotate(90, expand=True), 6
    if name == "transparent.png":
        image.putalpha(Image.fromarray(np.repeat(np.uint8([0, 255]), 320)[:, None].repeat(360, 1)))
        expected[:320] = 255
    if name == "16-bit.png":
        image = Image.fromarray(expected[..., 1].astype(np.uint16) * 257)
        expected = expected[..., [1, 1, 1]]
    image.save(tmp_path / name, exif=exif.tobytes(), quality=95)
    assert compute_psnr(read_image(tmp_path / name), expected + 0.01) > 35


def test_retargeting_crop_matches_reference_scale_and_position():
    scene = create_solo_scene(1, size=Size(960, 540), center_x=0.7, height=0.4)
    driving_keypoints = np.array(
        [scene.dancers[0].compute_keypoints(index / FPS, scene.size) for index in range(96)]
    )
    reference_keypoints = create_solo_scene(2, height=0.6).render_ground_truth(0)[1].skeleton
    crop = compute_retargeting_crop(driving_keypoints, reference_keypoints, Size(360, 640))
    assert crop.height == pytest.approx(540 * 0.4 / 0.6, rel=0.05)
    assert crop.x + crop.width / 2 == pytest.approx(0.7 * 960, abs=8)


@skip_without_programs("ffmpeg")
@pytest.mark.usefixtures("share_subject_locator")
def test_animate_copies_audio_and_labels_the_video(manifest, uninterrupted_run, tmp_path, capsys):
    driving = run_ffmpeg(
        "-i", manifest.with_name("first.mp4"), "-f lavfi -i sine=d=5 -c:v copy", tmp_path / "driving.mp4"
    )
    Image.fromarray(render_reference_image()).save(reference_path := tmp_path / "reference.png")
    out, options = tmp_path / "out.mp4", ["--start=1", "--seconds=0.5", "--sampling-steps=2"]
    run_module(
        "tiktok3k_app",
        "animate",
        uninterrupted_run,
        "--reference",
        reference_path,
        "--driving",
        driving,
        "--out",
        out,
        *options,
    )
    assert "12 frames" in capsys.readouterr().out
    with av.open(out) as container:
        assert "AI-generated" in container.metadata["comment"]
        assert [frame.to_ndarray(format="gray").shape for frame in container.decode(video=0)] == [
            (64, 40)
        ] * 12
    assert np.abs(AudioClip.from_file(out, 0, 0.5).samples).max() > 0.05
    Image.fromarray(render_reference_image()[:150]).save(reference_path)
    with pytest.raises(Tiktok3kError, match="no person was detected in --reference"):
        run_animate(
            uninterrupted_run,
            out=out,
            reference=reference_path,
            driving=driving,
            overwrite=True,
        )


@pytest.mark.usefixtures("share_subject_locator")
def test_preview_draws_the_fitted_pose_without_a_checkpoint(manifest, uninterrupted_run, tmp_path):
    run = replace(TrainingRun.from_directory(uninterrupted_run), directory=tmp_path)
    replace(run, config=replace(run.config, height=640, width=360)).write_file()
    reference, annotations = create_solo_scene(2, center_x=0.35, height=0.45).render_ground_truth(0)
    Image.fromarray(reference).save(reference_path := tmp_path / "reference.png")
    driving, out = manifest.with_name("first.mp4"), tmp_path / "preview.mp4"
    run_animate(tmp_path, reference=reference_path, driving=driving, seconds=0.2, preview=True, out=out)
    frames = list(iter_video_frames(out))
    assert len(frames) == 5
    rows, columns = np.nonzero(
        (np.abs(frames[0].astype(int) - reference).max(-1) > 60)[:600]
    )  # above the label
    nose, *ankles = annotations.skeleton[[INDEX[name] for name in ("nose", "left_ankle", "right_ankle")]]
    assert np.percentile(rows, [1, 99]) == pytest.approx([nose[1], np.mean(ankles, 0)[1]], abs=30)
    assert columns.mean() == pytest.approx(0.35 * 360, abs=20)


@pytest.mark.usefixtures("share_subject_locator", "share_text_encoder")
def test_animate_generates_video_from_prompt(uninterrupted_run, moves_dataset, tmp_path):
    run_train_motion(str(moves_dataset), out=tmp_path, steps=5)
    Image.fromarray(render_reference_image()).save(reference_path := tmp_path / "reference.png")
    options = {
        "reference": reference_path,
        "motion": tmp_path,
        "prompt": "Dance!",
        "seconds": 0.25,
        "sampling": SamplingConfig(sampling_steps=2),
    }
    run_animate(uninterrupted_run, out=tmp_path / "out.mp4", **options)
    assert count_frames((tmp_path / "out.mp4").read_bytes()) == 6
