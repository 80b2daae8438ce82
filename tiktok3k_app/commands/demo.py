"""`tiktok3k demo`: runs the whole pipeline on synthetic videos.

`ingest` cuts the videos of a manifest (a CSV file) into single-dancer clips. `annotate` adds keypoints, body
parts, depth and normals, and `train` fits a small video diffusion model. A shot is the footage between two
cuts.
"""

import shutil
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from annotate.command import run_annotate
from annotate.config import AnnotatorOptions
from curation.ingest import run_ingest
from curation.select.rules import SelectionRules
from tiktok3k.cluster.watchdog import kill_orphans
from tiktok3k.errors import require
from tiktok3k.options import format_flags
from tiktok3k.storage.atomic import list_file_names, write_atomically
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.video.geometry import Size
from tiktok3k.video.writer import VideoWriter
from training.config import TrainingConfig
from training.train import run_train

_FPS = 24
_SIZE = Size(384, 684)
_RENDER_PROCESS_COUNT = 2
_ANNOTATED_CLIP_COUNT = 4
_TRAINING_STEP_COUNT = 20


class _Shot(NamedTuple):
    background_seed: int
    dancers: list[SyntheticDancer]
    duration_s: float


class _Video(NamedTuple):
    split: str
    shots: list[_Shot]


_RULES = SelectionRules(min_dance_score=0, min_real_score=0)
"""The default filter thresholds would reject the synthetic dancers, which are not real people."""
_DUO = [SyntheticDancer(5, center_x=0.26, height=0.45), SyntheticDancer(6, center_x=0.74, height=0.45)]
_VIDEOS = {
    "solo": _Video("train", [_Shot(1, [SyntheticDancer(1)], 5)]),
    "another_solo": _Video("val", [_Shot(2, [SyntheticDancer(2)], 5)]),
    "cut": _Video("train", [_Shot(3, [SyntheticDancer(3)], 4.5), _Shot(4, [SyntheticDancer(4)], 4.5)]),
    "duo": _Video("train", [_Shot(5, _DUO, 4)]),
    "empty_room": _Video("train", [_Shot(6, [], 4)]),
}
_MANIFEST = "url,split,license\n" + "".join(
    f"videos/{name}.mp4,{video.split},CC0\n" for name, video in _VIDEOS.items()
)


def run_demo(directory: Path = Path("demo"), /) -> None:
    """Render a few synthetic videos, and run ingest, annotate and train on them.

    Args:
        directory: The output directory for the videos, the dataset, the run and the preview.
    """
    manifest_path, preview_path = directory / "manifest.csv", directory / "preview.mp4"
    dataset, run_directory = directory / "dataset", directory / "run"
    is_earlier_demo = manifest_path.is_file() and manifest_path.read_bytes() == _MANIFEST.encode()
    require(
        is_earlier_demo or not list_file_names(directory),
        f"{directory} is not empty; pass another directory for the demo",
    )
    with write_atomically(manifest_path) as temporary_path:
        temporary_path.write_bytes(_MANIFEST.encode())
    print("Rendering two solo dances, two more joined by a cut, a duo and an empty room")
    with kill_orphans(), ProcessPoolExecutor(_RENDER_PROCESS_COUNT, get_context("spawn")) as pool:
        list(pool.map(_render_video, [directory / "videos" / f"{name}.mp4" for name in _VIDEOS]))

    print(
        f"\n$ tiktok3k ingest {manifest_path} --dataset {dataset} {' '.join(format_flags(_RULES.overrides))}"
    )
    run_ingest(str(manifest_path), dataset=dataset, rules=_RULES)
    print(f"\n$ tiktok3k annotate {dataset} --annotator lite --limit {_ANNOTATED_CLIP_COUNT}")
    # `lite` is the small annotation model, which runs on a CPU.
    run_annotate(dataset, options=AnnotatorOptions(annotator="lite"), limit=_ANNOTATED_CLIP_COUNT)
    print(f"\n$ tiktok3k train {dataset} --out {run_directory} --preset tiny --steps {_TRAINING_STEP_COUNT}")
    config = TrainingConfig(preset="tiny", steps=_TRAINING_STEP_COUNT)
    run_train(str(dataset), out=run_directory, config_options=config)

    if not preview_path.exists():
        with write_atomically(preview_path) as temporary_path:
            shutil.copyfile(min((dataset / "previews").glob("*.maps.mp4")), temporary_path)
    print(f"\nFrame, skeleton, parts, depth and normals, side by side: {preview_path}")


def _render_video(path: Path) -> None:
    """Write the entry of `_VIDEOS` that is named by the stem of `path`, unless the file exists."""
    if path.exists():
        return
    with write_atomically(path) as temporary_path, VideoWriter(temporary_path, _FPS) as writer:
        for shot in _VIDEOS[path.stem].shots:
            scene = SyntheticScene(shot.background_seed, shot.dancers, _SIZE)
            for frame in scene.iter_frames(shot.duration_s, _FPS):
                writer.write_frame(frame)
