"""The Sapiens annotator, with tiny random models and with an oracle that returns synthetic ground truth."""

import json
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from transformers import Sapiens2ImageProcessor

import tiktok3k
from annotate.annotators.base import AnnotatorFactory
from annotate.annotators.sapiens import geometry
from annotate.annotators.sapiens.annotator import SapiensAnnotator
from annotate.annotators.sapiens.subject_mask import remove_bystanders
from annotate.annotators.sapiens.validation import compute_processor_errors, validate_outputs
from annotate.config import AnnotatorOptions
from annotate.pipeline import annotate_clip
from benchmarks.models import build_random_sapiens2
from tests.devices import CPU, requires_gpu
from tests.support import FPS, create_solo_scene, read_samples, run_cli, write_video
from tiktok3k.body import keypoints, parts
from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.errors import Tiktok3kError
from tiktok3k.models.download import fetch_pose_model
from tiktok3k.models.loading import IMAGENET_MEAN, IMAGENET_STD
from tiktok3k.models.runtime import Runtime
from tiktok3k.video.clip import VideoClip
from tiktok3k.video.frame import YuvImage
from tiktok3k.video.geometry import Size

FRAME_SIZES = [Size(180, 320), Size(320, 180), Size(240, 240), Size(576, 1024)]
DEVICES = ["cpu", pytest.param("cuda", marks=requires_gpu, id="gpu")]


class FakeSapiens1Model(torch.nn.Module):
    """Has the input and output shapes of a first-generation network, and heatmaps with one peak."""

    def __init__(self, channels: int, stride: int, is_pose: bool):
        super().__init__()
        self.is_pose = is_pose
        self.conv = torch.nn.Conv2d(3, channels, stride, stride)

    def forward(self, pixels):
        if not self.is_pose:
            return torch.sin(2 * self.conv(pixels))
        y = torch.arange(256).view(-1, 1).to(pixels)
        x = torch.arange(192).to(pixels)
        peaks = torch.sigmoid(self.conv(pixels[:, :, ::16, ::16]).mean((2, 3)) * 3)[..., None, None]
        return torch.exp(-((x - 20 - 150 * peaks) ** 2 + (y - 20 - 200 * peaks.flip(1)) ** 2) / 72)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    for task, name in zip(MAP_NAMES, ("pose", "seg", "pointmap", "normal"), strict=True):
        build_random_sapiens2(task, "tiny").save_pretrained(directory / f"sapiens2-{name}-0.4b")
    return directory


def load_sapiens2_annotator(weights, device="cpu", **options):
    annotator_options = AnnotatorOptions(
        weights=weights, device=device, no_compile=True, precision="float32", **options
    )
    return AnnotatorFactory.fetch_weights(
        annotator_options.resolve_spec(), annotator_options
    ).load_annotator()


def create_annotator(functions, generation, input_size, **options):
    """Return an annotator whose networks are `functions` of the pixels, by task."""

    def load_network(task):
        network = torch.nn.Module()
        network.forward, network.input_size = functions[task].__call__, input_size
        return network

    loaders = {task: partial(load_network, task) for task in functions}
    return SapiensAnnotator(loaders, generation, Runtime(CPU), **options)


def predict_tasks(annotator, rgb, box):
    """Return the maps of one frame, with bystanders not yet removed."""
    next(annotator([YuvImage.from_rgb(rgb)], box[None]))
    device = annotator.runtime.device
    frames, boxes = torch.tensor(rgb[None]).permute(0, 3, 1, 2), torch.tensor(box[None]).float()
    maps, _ = annotator.predict_tasks(frames.contiguous().to(device), boxes.to(device))
    return {task: tensor[0].cpu().numpy() for task, tensor in maps.items()}


def render_frame_and_box(size):
    rgb, maps = create_solo_scene(1, size=size).render_ground_truth(0)
    return rgb, keypoints.compute_keypoint_box(maps.skeleton) + [-9, -15, 9, 9]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", FRAME_SIZES)
def test_sapiens2_matches_transformers_processor(weights, size, device):
    sapiens = load_sapiens2_annotator(weights, device)
    pose_network = sapiens.loaders["skeleton"]()
    sapiens.loaders["skeleton"] = lambda: pose_network
    y = torch.arange(64, device=device).view(-1, 1)
    x = torch.arange(48, device=device)

    def replace_with_gaussians(_module, _inputs, maps):
        peaks = torch.sigmoid(maps[..., 10:30, 10:30].mean((2, 3)) * 5)[..., None, None]
        return torch.exp(-((x - 47 * peaks) ** 2 + (y - 63 * peaks.flip(1)) ** 2) / 18)

    pose_network.model.decode_head.register_forward_hook(replace_with_gaussians)
    rgb, box = render_frame_and_box(size)
    assert len(np.unique(predict_tasks(sapiens, rgb, box)["seg"])) > 5
    errors = compute_processor_errors(sapiens, rgb, box)
    assert errors["skeleton"] < 0.25
    assert errors["seg"] < 0.001
    assert errors["normal"] < 0.5
    assert errors["depth"] < 0.001


def test_decode_heatmaps_matches_transformers_processor():
    torch.manual_seed(0)
    peak_x, peak_y = torch.rand(2, 2, 308, 1, 1)
    y, x = torch.arange(256).view(-1, 1), torch.arange(192)
    heatmaps = 0.9 * torch.exp(-((x - 191 * peak_x) ** 2 / 72 + (y - 255 * peak_y) ** 2 / 50))
    heatmaps += 0.01 * torch.rand(2, 308, 256, 192)
    boxes = torch.tensor([[50.0, 80, 400, 900], [0, 0, 700, 300]])
    decoded = geometry.decode_heatmaps(heatmaps, *geometry.compute_pose_crops(boxes, (1024, 768)))
    xywh_boxes = [[[*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]] for box in boxes]
    poses = Sapiens2ImageProcessor().post_process_pose_estimation(
        SimpleNamespace(heatmaps=heatmaps), xywh_boxes
    )
    for actual, [expected] in zip(decoded, poses, strict=True):
        assert (actual[:, :2] - expected["keypoints"]).norm(dim=1).max() < 0.25


@pytest.mark.parametrize("size", FRAME_SIZES[:3])
@torch.no_grad()
def test_sapiens1_matches_opencv_reference(size):
    torch.manual_seed(0)
    shapes = {
        "skeleton": (308, 4, True),
        "seg": (28, 2, False),
        "depth": (1, 1, False),
        "normal": (3, 2, False),
    }
    models = {task: FakeSapiens1Model(*shape) for task, shape in shapes.items()}
    rgb, box = render_frame_and_box(size)
    actual = predict_tasks(create_annotator(models, 1, (1024, 768)), rgb, box)

    def run_model(task, image):
        pixels = torch.tensor((image / 255 - IMAGENET_MEAN) / IMAGENET_STD).float().permute(2, 0, 1)
        return models[task](pixels[None])[0].numpy()

    resized = cv2.resize(rgb.astype(np.float32), (768, 1024)).round()
    seg, depth, normal = (
        np.dstack([cv2.resize(c, size) for c in run_model(name, resized)])
        for name in ("seg", "depth", "normal")
    )
    labels = seg.argmax(-1)
    assert (actual["seg"] == labels + (labels >= 2)).mean() >= 0.999
    assert np.abs(actual["depth"] - 1 - depth[..., 0]).mean() < 0.001 * np.ptp(depth)
    cosines = F.cosine_similarity(torch.tensor(normal), torch.tensor(actual["normal"] - 127.5), -1)
    assert cosines.clamp(max=1).acos().rad2deg().mean() < 0.5
    left, top, right, bottom = geometry.tighten_boxes(
        torch.tensor(box[None]).float(), torch.tensor(actual["seg"][None] > 0)
    )[0].tolist()
    height = 1.25 * max(bottom - top, (right - left) * 4 / 3)
    crop_size = np.array([0.75 * height, height])
    origin = np.array([left + right, top + bottom]) / 2 - crop_size / 2
    crop_to_frame = np.column_stack([np.diag(crop_size / [767, 1023]), origin])
    heatmaps = run_model(
        "skeleton",
        cv2.warpAffine(
            rgb.astype(np.float32), crop_to_frame, (768, 1024), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        ),
    )
    peaks = [[m["m10"] / m["m00"], m["m01"] / m["m00"]] for m in map(cv2.moments, heatmaps)]
    assert (
        np.abs(actual["skeleton"][:, :2] - (origin + np.divide(peaks, [191, 255]) * crop_size)).max() < 0.25
    )


class Oracle:
    """A fake network that registers its input to `rgb`, and returns the ground truth warped the same way."""

    def __init__(self, rgb, ground_truth, corrupt_output=lambda task, output: output):
        self.rgb, self.ground_truth, self.corrupt_output = rgb, ground_truth, corrupt_output
        self.sift = cv2.SIFT_create(contrastThreshold=0.02)
        self.source_points, self.source_descriptors = self.sift.detectAndCompute(rgb, None)
        self.transform_cache = {}

    def create_annotator(self, generation, **options):
        def predict_batch(task, batch):
            return torch.stack([self.predict_output(task, pixels, generation) for pixels in batch])

        functions = {task: partial(predict_batch, task) for task in MAP_NAMES}
        return create_annotator(functions, generation, (512, 384), **options)

    def predict_output(self, task, pixels, generation):
        image = (pixels.permute(1, 2, 0).numpy() * IMAGENET_STD + IMAGENET_MEAN) * 255
        image = image.clip(0, 255).astype(np.uint8)
        if (key := image[::16, ::16].tobytes()) not in self.transform_cache:
            self.transform_cache[key] = self.estimate_transform(image)
        transform, maps = self.transform_cache[key], self.ground_truth
        if task == "skeleton":
            peaks = (maps.skeleton[:, :2] @ transform[:, :2].T + transform[:, 2]) * [95 / 383, 127 / 511]
            y, x = np.mgrid[:128, :96]
            gaussians = np.exp(-((x - peaks[:, :1, None]) ** 2 + (y - peaks[:, 1:, None]) ** 2) / 18)
            output = gaussians * maps.skeleton[:, 2:, None]
        else:
            labels = maps.seg - (maps.seg >= 2) * (generation == 1)
            channels = {
                "seg": np.eye(29)[labels][..., : 27 + generation],
                "depth": maps.depth[..., None] - (generation == 1),  # the processor adds 1
                "normal": maps.normal / 127.5 - 1,
            }[task].transpose(2, 0, 1)
            output = np.stack([cv2.warpAffine(x.astype(np.float32), transform, (384, 512)) for x in channels])
        return self.corrupt_output(task, torch.tensor(output).float())

    def estimate_transform(self, image):
        """Return the affine transform from `rgb` to `image`, by SIFT matching and ECC refinement."""
        points, descriptors = self.sift.detectAndCompute(image, None)
        matches = cv2.BFMatcher(crossCheck=True).match(self.source_descriptors, descriptors)
        source = np.float32([self.source_points[match.queryIdx].pt for match in matches])
        target = np.float32([points[match.trainIdx].pt for match in matches])
        initial = cv2.estimateAffine2D(source, target)[0].astype(np.float32)
        source_gray, target_gray = (cv2.cvtColor(x, cv2.COLOR_RGB2GRAY) for x in (self.rgb, image))
        target_mask = cv2.warpAffine(np.ones_like(source_gray), initial, (384, 512)) & (target_gray > 5)
        target_mask = cv2.erode(target_mask.astype(np.uint8), None, iterations=4)
        source_mask = cv2.warpAffine(target_mask, cv2.invertAffineTransform(initial), source_gray.shape[::-1])
        if not cv2.erode(source_mask, None).any():
            return initial
        criteria = (3, 30, 1e-5)
        return cv2.findTransformECC(
            source_gray, target_gray, initial, cv2.MOTION_AFFINE, criteria, target_mask, 3
        )[1]


@pytest.mark.parametrize("generation", [1, 2])
def test_annotate_clip_keeps_maps_aligned_through_crop_resize_and_encoding(tmp_path, generation):
    rgb, maps = create_solo_scene(1, size=Size(960, 540), center_x=0.7, height=0.7).render_ground_truth(0)
    video = write_video(tmp_path / "v.mp4", [cv2.copyMakeBorder(rgb, 60, 60, 0, 0, cv2.BORDER_CONSTANT)] * 3)
    box = keypoints.compute_keypoint_box(maps.skeleton) + [-20, -40, 20, 20]
    row = {
        "width": 960,
        "height": 540,
        "crop_x": 0,
        "crop_y": 60,
        "start_s": 0,
        "end_s": 3 / FPS,
        "fps": FPS,
        "frames": 3,
    }
    clip = VideoClip.from_clip_row({**row, "track": [0, *box]}, video, max_height=432)
    assert clip.size.height == 432
    assert clip.size.width < 432
    sapiens = Oracle(rgb, maps).create_annotator(generation, batch_size=2)
    actual = tiktok3k.decode(annotate_clip(clip, sapiens, MAP_NAMES, {"clip_id": "a"}))
    crop = clip.source_crop._replace(y=0)
    scale = np.divide(clip.size, clip.source_crop.size)
    seg, depth, normal = (
        cv2.resize(x[crop.slices], clip.size, interpolation=cv2.INTER_NEAREST_EXACT)
        for x in (maps.seg, maps.depth, maps.normal)
    )
    is_visible = maps.skeleton[:, 2] > 0
    interior = cv2.erode((seg > 0).astype(np.uint8), None, iterations=2) > 0
    expected_positions = (maps.skeleton[is_visible, :2] - crop[:2] + 0.5) * scale - 0.5
    assert np.abs(actual["skeleton"][2, is_visible, :2] - expected_positions).max() < 0.7
    assert (actual["seg"][2] == seg)[seg > 0].mean() > 0.95
    assert np.median(np.abs(actual["depth"][2] - depth)[interior]) < 0.003
    assert (actual["normal"][2] * (normal / 127.5 - 1)).sum(-1)[interior].mean() > 0.99


def negate_channel(channel, output):
    return output * (1 - 2 * torch.eye(3)[channel]).view(3, 1, 1)


@pytest.mark.parametrize(
    ("task", "corrupt_output", "message"),
    [
        (None, None, None),
        ("normal", partial(negate_channel, 0), "normal X axis"),
        ("normal", partial(negate_channel, 1), "normal Y axis"),
        ("normal", partial(negate_channel, 2), "normal Z axis"),
        ("depth", lambda x: 6 - x, "direction of depth"),
        ("skeleton", lambda x: x[keypoints.FLIP_INDICES], "left and right of keypoints"),
        ("seg", lambda x: x[list(parts.FLIP_INDICES)], "left and right of parts"),
        ("depth", lambda x: x * torch.nan, "depth output contains NaN"),
    ],
)
def test_validate_outputs_detects_injected_errors(task, corrupt_output, message):
    from annotate.annotators.lite import LiteAnnotator  # a bare GPU image has no LiteRT

    (rgb, box), maps = render_frame_and_box(Size(360, 640)), create_solo_scene(1).render_ground_truth(0)[1]
    sapiens = Oracle(rgb, maps, lambda name, x: corrupt_output(x) if name == task else x).create_annotator(2)
    arguments = sapiens, LiteAnnotator(fetch_pose_model(), MAP_NAMES), [YuvImage.from_rgb(rgb)], box[None]
    if message:
        with pytest.raises(Tiktok3kError, match=message):
            validate_outputs(*arguments)
    else:
        assert validate_outputs(*arguments) == []


def test_batch_size_halves_on_out_of_memory(weights):
    sapiens = load_sapiens2_annotator(weights, maps=("skeleton",), batch_size=8)
    rgb, box = render_frame_and_box(FRAME_SIZES[0])
    predict_tasks(sapiens, rgb, box)
    network = sapiens.networks["skeleton"]

    def raise_oom_above_batch_2(pixels):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return network(pixels)

    sapiens.networks["skeleton"] = raise_oom_above_batch_2
    frames = [YuvImage.from_rgb(rgb) for _ in range(11)]
    assert [id(frame) for frame, _ in sapiens(frames, np.tile(box, (11, 1)))] == list(map(id, frames))
    assert sapiens.batch_size == 2


def test_remove_bystanders_keeps_only_the_dancer():
    maps = create_solo_scene(1, center_x=0.3, height=0.4).render_ground_truth(0)[1]
    other = create_solo_scene(2, center_x=0.88, height=0.25).render_ground_truth(0)[1]
    assert np.array_equal(
        remove_bystanders(np.maximum(maps.seg, other.seg), maps.skeleton, np.zeros(4)), maps.seg
    )


def truncate_clips(dataset, frame_count):
    """Shorten every clip in the catalog to its first `frame_count` frames."""
    path = dataset / "catalog/clips.parquet"
    table = pq.read_table(path)
    rows = [
        {**row, "frames": frame_count, "end_s": row["start_s"] + frame_count / FPS}
        for row in table.to_pylist()
    ]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path)


def test_annotate_command_runs_sapiens2_and_warns_about_random_weights(weights, ingested_dataset_copy):
    truncate_clips(ingested_dataset_copy, 8)  # each frame costs four forward passes, whatever --max-height is
    options = ["--weights", weights, "--device", "cpu", "--limit", 1, "--max-height", 128]
    output = run_cli("annotate", ingested_dataset_copy, *options)
    assert "self-check: could not confirm" in output
    [sample] = read_samples(ingested_dataset_copy).values()
    assert tiktok3k.decode(sample)["normal"].shape == (8, 128, 72, 3)
    assert json.loads(sample["json"])["precision"].keys() == set(MAP_NAMES)


def test_sapiens1_loads_from_weights_directory(sapiens1_weights):
    annotator_options = AnnotatorOptions(annotator="sapiens", weights=sapiens1_weights, device="cpu")
    maps = predict_tasks(
        AnnotatorFactory.fetch_weights(annotator_options.resolve_spec(), annotator_options).load_annotator(),
        *render_frame_and_box(FRAME_SIZES[0]),
    )
    shapes = {"seg": (320, 180), "skeleton": (308, 3), "depth": (320, 180), "normal": (320, 180, 3)}
    assert {task: array.shape for task, array in maps.items()} == shapes
