"""`tiktok3k models`: downloads pretrained weights in advance.

A stage is a step of the pipeline: `ingest` cuts videos into clips, and `annotate` runs an annotator, a model
that predicts keypoints, body parts, depth and normals.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from annotate.config import AnnotatorOptions
from tiktok3k.errors import Tiktok3kError, require
from training.config import TrainingConfig

StageName = Literal["ingest", "annotate", "train", "prompt", "evaluate"]


def run_models(
    *stages: Annotated[StageName, Parameter(name="STAGE")],
    annotator_options: AnnotatorOptions = AnnotatorOptions(),
    base: str = TrainingConfig().base,
    dino: str = TrainingConfig().dino,
    check: bool = False,
) -> None:
    """Download models in advance, so that compute nodes need no internet access.

    Args:
        stages: The stages whose models to download: ingest and annotate by default.
            "ingest" includes the text encoder of `search`, `review` and `--tag`. "prompt" is that of
            `animate --prompt`. "evaluate" stores the metric networks in --weights, or else in
            tiktok3k's cache.
        annotator_options: The annotator, as for `annotate`.
        base: The Stable Video Diffusion model, as for `train`.
        dino: DINOv2, as for `train`.
        check: Download nothing, and load each model as a node without internet access would.
    """
    if check:
        os.environ["HF_HUB_OFFLINE"] = os.environ["PIP_NO_INDEX"] = "1"
    fetchers: dict[StageName, Callable[[], list[Path]]] = {
        "ingest": lambda: _fetch_ingest_models(check),
        "annotate": lambda: _fetch_annotator_models(annotator_options, check),
        "train": lambda: _fetch_training_models(TrainingConfig(base=base, dino=dino), check),
        "prompt": lambda: _fetch_text_model(check),
        "evaluate": lambda: _fetch_metric_models(annotator_options.weights, check),
    }
    errors = []
    for stage in stages or ("ingest", "annotate"):
        try:
            print(f"{stage}: {'loaded' if check else 'ready'}", *fetchers[stage](), sep="\n  ")
        except Tiktok3kError as error:
            errors.append(f"{stage}: {error}")
    require(not errors, "\n".join(errors))


def _fetch_ingest_models(should_load: bool) -> list[Path]:
    from curation.measure.models import ModelPaths
    from tiktok3k.models.onnx_models import TEXT_ENCODER
    from tiktok3k.vision.siglip import ImageEncoder, TextEncoder

    paths = ModelPaths.fetch_files()
    TextEncoder()  # fetches its tokenizer and its weights
    if should_load:
        from tiktok3k.vision.person_detector import PersonDetector
        from tiktok3k.vision.pose import PoseEstimator

        PersonDetector(paths.detector), PoseEstimator(paths.pose), ImageEncoder(paths.image_encoder)
    return [*paths, TEXT_ENCODER.fetch_file()]


def _fetch_annotator_models(options: AnnotatorOptions, should_load: bool) -> list[Path]:
    from annotate.annotators.base import AnnotatorFactory

    factory = AnnotatorFactory.fetch_weights(options.resolve_spec(), replace(options, device="cpu"))
    if should_load:
        factory.plugin.check_weights(factory)
    return list(factory.models.values())


def _fetch_training_models(config: TrainingConfig, should_load: bool) -> list[Path]:
    from training.model.weights import fetch_pretrained_weights

    directories = [directory for directory in fetch_pretrained_weights(config, Path()) if directory]
    if should_load:
        from tiktok3k.models.runtime import Runtime
        from training.model.components import load_svd

        load_svd(config, Path(), Runtime.select_for_diffusion("cpu"))
    return directories


def _fetch_text_model(should_load: bool) -> list[Path]:
    from tiktok3k.models.download import fetch_hub_model
    from training.motion.text import TEXT_FILES, TEXT_MODEL_ID, TextEncoder

    if should_load:
        TextEncoder()
    return [fetch_hub_model(TEXT_MODEL_ID, TEXT_FILES)]


def _fetch_metric_models(directory: Path | None, should_load: bool) -> list[Path]:
    """Fetch the networks that have a direct link, and name the source of the others."""
    from tiktok3k.models.download import fetch_pose_model
    from training.evaluation import weights
    from training.evaluation.evaluator import load_network

    directory = directory or weights.get_default_weights_directory()
    try:
        if not should_load:
            weights.download_weights(directory)
    finally:
        missing = weights.describe_missing_weights(directory)
        for metric, description in missing.items():
            print(f"evaluate: {metric} {description}")
    not_downloaded = [metric for metric in missing if weights.WEIGHT_FILES[metric].url]
    require(not not_downloaded, f"{directory} lacks the weights of {', '.join(not_downloaded)}")
    paths = weights.find_weight_paths(directory)
    if should_load:
        for metric, path in paths.items():
            load_network(metric, path)
    return [*paths.values(), fetch_pose_model()]
