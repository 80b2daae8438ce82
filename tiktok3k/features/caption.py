"""A caption of each clip, from an image-text-to-text model of `transformers`."""

import zlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from tiktok3k.cluster.tasks import WorkerResources
from tiktok3k.errors import InputError, Tiktok3kError, require, wrap_parse_errors
from tiktok3k.features.base import FeatureExtractor, Features
from tiktok3k.models.download import fetch_hub_model
from tiktok3k.video.clip import VideoClip

CAPTION_INSTRUCTION = (
    "Describe the dance, the clothing and the location in one sentence. Call the dancer 'a person'. "
    "Do not mention age, race or gender."
)
"""The prompt for a model with a chat template. Any other model gets only the image."""

_MAX_TOKEN_COUNT = 60
_MAX_HEIGHT = 512
_MODEL_FILES = ("config.json", "*.safetensors", "*.[jt]*")
"""The last pattern matches the processor's .json, .jinja and .txt files, which differ between models."""


def create_caption_extractor(model_name: str) -> FeatureExtractor:
    """Return the extractor `caption` for `model_name`, a Hugging Face model id or a local directory.

    Its version is a hash of `model_name`, so the captions of another model count as missing.
    """
    require(model_name, "caption= needs a model, such as caption=HuggingFaceTB/SmolVLM-256M-Instruct")
    return FeatureExtractor(
        name="caption",
        version=zlib.crc32(model_name.encode()),
        load_extractor=partial(_load_extractor, model_name),
        fetch_weights=partial(_fetch_weights, model_name),
        resources=WorkerResources(memory_gb=4, workers_per_gpu=1),
        max_height=_MAX_HEIGHT,
    )


def _fetch_weights(model_name: str) -> Path:
    """Download the model, after checking from its configuration that it can caption images."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig, AutoProcessor

    license_notice = "Check its license."
    directory = fetch_hub_model(model_name, ["config.json"], license_notice)
    try:
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise Tiktok3kError(f"cannot read the configuration of {model_name}: {cause}") from error
    require(
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        f"the caption model must be an image-text-to-text model, and {model_name} is a {config.model_type}",
    )
    directory = fetch_hub_model(model_name, _MODEL_FILES, license_notice)
    with wrap_parse_errors(f"the processor in {directory}", "delete it and download it again"):
        AutoProcessor.from_pretrained(directory, trust_remote_code=False)
    return directory


def _load_extractor(model_name: str) -> Callable[[VideoClip], Features]:
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from tiktok3k.models.loading import load_frozen_model
    from tiktok3k.models.runtime import Runtime

    torch.set_num_threads(1)
    runtime, directory = Runtime.select_for_inference(), fetch_hub_model(model_name, _MODEL_FILES)
    processor = AutoProcessor.from_pretrained(directory, trust_remote_code=False)
    model = load_frozen_model(
        AutoModelForImageTextToText, directory, dtype=runtime.dtype, trust_remote_code=False
    ).to(runtime.device)

    @torch.inference_mode()
    def extract_features(clip: VideoClip) -> Features:
        """Return `caption`: the greedy decoding for the clip's middle frame."""
        image = Image.fromarray(next(islice(clip.iter_frames(), clip.frame_count // 2, None)).rgb)
        if processor.chat_template:
            content = [{"type": "image", "image": image}, {"type": "text", "text": CAPTION_INSTRUCTION}]
            inputs = processor.apply_chat_template(
                [{"role": "user", "content": content}],
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        else:
            inputs = processor(images=image, return_tensors="pt")
        inputs = inputs.to(runtime.device, runtime.dtype)  # it casts only floating-point tensors
        tokens = model.generate(**inputs, max_new_tokens=_MAX_TOKEN_COUNT, do_sample=False)[0]
        if "input_ids" in inputs and not model.config.is_encoder_decoder:  # the output starts with the prompt
            tokens = tokens[inputs["input_ids"].shape[1] :]
        if not (caption := " ".join(processor.decode(tokens, skip_special_tokens=True).split())):
            raise InputError(f"{model_name} returned an empty caption")
        return {"caption": caption}

    return extract_features
