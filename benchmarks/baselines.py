"""Baselines for `benchmarks.commands`: the minimum work of each command, with third-party libraries alone.

`python -m benchmarks.baselines FUNCTION ARGUMENT...` calls one public function in a new process, so all
arguments are strings. Imports are local, so that each baseline pays only for those that it needs.
"""

import io
import json
import os
import shutil
import sys
import tarfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

X264_OPTIONS = {"preset": "veryfast", "tune": "fastdecode", "crf": "16", "x264-params": "keyint=16:bframes=0"}
_EXPORTED_KEYPOINT_COUNT = 63  # body, feet and hands
_VIDEOS_PER_SAMPLE = 4  # RGB, segmentation, depth and normals
_FRAMES_PER_SAMPLE = 8


class _TarMember(NamedTuple):
    shard: Path
    name: str
    offset: int
    size: int


_Video = str | Path | _TarMember


def start_python() -> None:
    """Do nothing, which measures the interpreter's startup."""


def download_urls(url_file: str, output_directory: str) -> None:
    """Download the URLs that `url_file` lists with yt-dlp."""
    from yt_dlp import main

    main(
        [
            "--quiet",
            "--ignore-config",
            "--no-cache-dir",
            "--fixup=never",
            "-P",
            output_directory,
            "-a",
            url_file,
        ]
    )


def read_catalog(dataset: str) -> None:
    """Read the dataset's tables of videos and clips."""
    import pyarrow.parquet as pq

    for name in ("sources", "clips"):
        pq.ParquetFile(f"{dataset}/catalog/{name}.parquet").read()


def decode_videos(*directories: str) -> None:
    """Decode every MP4 file under `directories`."""
    _map_on_all_cores(_decode_video, [path for name in directories for path in Path(name).rglob("*.mp4")])


def transcode_videos(directory: str) -> None:
    """Decode every MP4 file under `directory`, and encode it with x264."""
    _map_on_all_cores(_transcode_video, list(Path(directory).rglob("*.mp4")))


def estimate_poses(*videos: str) -> None:
    """Decode `videos`, and run the pose model BlazePose once per frame."""
    _map_on_all_cores(_run_pose_model, videos)


def annotate_samples(dataset: str) -> None:
    """Transcode every video in the shards, and invoke BlazePose once per RGB frame."""
    _map_on_all_cores(_annotate_member, _list_members(dataset, ".mp4"))


def encode_pngs(dataset: str) -> None:
    """Encode every frame of every video in the shards as PNG."""
    _map_on_all_cores(_encode_video_as_pngs, _list_members(dataset, ".mp4"))


def transcode_rgb_and_seg(dataset: str) -> None:
    """Transcode the RGB video and the segmentation video of each clip."""
    members = _list_members(dataset, ".rgb.mp4") + _list_members(dataset, ".seg.mp4")
    _map_on_all_cores(_transcode_video, members)


def write_keypoints(dataset: str, output_directory: str, unit: str = "clip") -> None:
    """Write the keypoints as JSON, with one file per `unit`, which is `clip` or `frame`."""
    import numpy as np

    for clip_index, member in enumerate(_list_members(dataset, ".skeleton.npy")):
        keypoints = (
            np.load(_read_member(member))[:, :_EXPORTED_KEYPOINT_COUNT].astype(float).round(2).tolist()
        )
        for file_index, values in enumerate(keypoints if unit == "frame" else [keypoints]):
            Path(output_directory, f"{clip_index}-{file_index}").write_text(json.dumps(values))


def compute_checksums(dataset: str) -> None:
    """Compute the CRC-32 of all bytes of the shards."""
    for shard in Path(dataset).glob("shards/*.tar"):
        with shard.open("rb") as file:
            while data := file.read(2**20):
                zlib.crc32(data)


def copy_shard(dataset: str, output_directory: str) -> None:
    """Copy the first training shard, and flush the copy to disk."""
    output_path = Path(output_directory, "shard")
    shutil.copyfile(min(Path(dataset).glob("shards/train-*.tar")), output_path)
    with output_path.open("rb") as file:
        os.fsync(file.fileno())


def load_detector() -> None:
    """Load DETR with transformers."""
    from transformers import DetrForObjectDetection

    DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50", local_files_only=True)


def run_unet(run_directory: str, mode: str, pass_count: str, batch_size: str = "1") -> None:
    """Run the UNet of a training run with `--preset tiny` on noise.

    If `mode` is `train` rather than `infer`, each pass also encodes one sample and steps the optimizer.
    """
    import torch
    from diffusers import AutoencoderKLTemporalDecoder, UNetSpatioTemporalConditionModel

    is_training, size = mode == "train", int(batch_size)
    vae = AutoencoderKLTemporalDecoder.from_pretrained(f"{run_directory}/base/vae").requires_grad_(False)
    unet = UNetSpatioTemporalConditionModel.from_pretrained(f"{run_directory}/base/unet")
    unet.requires_grad_(is_training)
    optimizer = torch.optim.AdamW(unet.parameters(), fused=True)
    for _ in range(int(pass_count)):
        latents = torch.randn(size, 8, 8, 16, 9)  # [batch, frames, channels, height, width]
        tokens = torch.randn(size, 17, 32)  # [batch, cross-attention tokens, channels]
        prediction = unet(latents, 1.0, tokens, torch.ones(size, 3)).sample
        if is_training:
            vae.encode(torch.randn(9, 3, 128, 72))  # 8 frames and the reference image
            prediction.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def train_motion(step_count: str) -> None:
    """Load the text encoder MiniLM, and train linear layers of the sizes in the text-to-motion model."""
    import torch
    from transformers import BertModel

    BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", local_files_only=True)
    layer_shapes = [(1000, 512), (512, 512), (512, 48), (48, 512), (512, 512), (512, 1000), (1000, 384)]
    model = torch.nn.Sequential(*(torch.nn.Linear(*shape) for shape in layer_shapes))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(int(step_count)):
        model(torch.randn(128, 1000)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def decode_arrays(dataset: str) -> None:
    """Decode every video in the shards to NumPy arrays, and discard them."""
    for member in _list_members(dataset, ".mp4"):
        pixel_format = None if member.name.endswith(("seg.mp4", "depth.mp4")) else "rgb24"
        for frame in _iter_frames(member):
            frame.to_ndarray(format=pixel_format)


def decode_training_samples(dataset: str, sample_count: str) -> None:
    """Import torch, and decode the first frames of four videos for each sample."""
    import torch  # noqa: F401

    members = _list_members(dataset, ".mp4")
    for index in range(_VIDEOS_PER_SAMPLE * int(sample_count)):
        list(islice(_iter_frames(members[index % len(members)]), _FRAMES_PER_SAMPLE))


def _map_on_all_cores(function, items) -> None:
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(function, items))


def _list_members(dataset: str, suffix: str) -> list[_TarMember]:
    members = []
    for shard in sorted(Path(dataset).glob("shards/*.tar")):
        with tarfile.open(shard) as tar:
            members += [
                _TarMember(shard, info.name, info.offset_data, info.size)
                for info in tar
                if info.name.endswith(suffix)
            ]
    return members


def _read_member(member: _TarMember) -> io.BytesIO:
    with member.shard.open("rb") as file:
        file.seek(member.offset)
        return io.BytesIO(file.read(member.size))


def _iter_frames(video: _Video):
    import av

    with av.open(_read_member(video) if isinstance(video, _TarMember) else video) as container:
        container.streams.video[0].codec_context.thread_count = 1
        yield from container.decode(video=0)


def _decode_video(video: _Video) -> None:
    for _ in _iter_frames(video):
        pass


def _transcode_video(video: _Video) -> None:
    import av

    with av.open(io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", 30, X264_OPTIONS)
        for index, frame in enumerate(_iter_frames(video)):
            if index == 0:
                stream.width, stream.height, stream.thread_count = frame.width, frame.height, 1
                stream.pix_fmt = "yuv444p" if frame.format.name == "gbrp" else frame.format.name
            frame.pts, frame.time_base, frame.pict_type = index, 1 / stream.codec_context.framerate, 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@cache
def _load_pose_model():
    from ai_edge_litert.interpreter import Interpreter

    from tiktok3k.models.download import fetch_pose_model

    interpreter = Interpreter(str(fetch_pose_model()), num_threads=1)
    interpreter.allocate_tensors()
    return interpreter


def _run_pose_model(video: _Video) -> None:
    interpreter = _load_pose_model()
    for _ in _iter_frames(video):
        interpreter.invoke()


def _annotate_member(member: _TarMember) -> None:
    _transcode_video(member)
    if member.name.endswith(".rgb.mp4"):
        _run_pose_model(member)


def _encode_video_as_pngs(video: _Video) -> None:
    import cv2

    for frame in _iter_frames(video):
        cv2.imencode(".png", frame.to_ndarray(format="bgr24", threads=1))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
