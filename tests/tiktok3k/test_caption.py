"""The captioning feature extractor, with tiny randomly initialized models of transformers' classes."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import read_clip_rows
from tiktok3k.errors import Tiktok3kError
from tiktok3k.features.caption import create_caption_extractor
from tiktok3k.video.clip import VideoClip

WORDS = ("[PAD]", "[UNK]", "[BOS]", "[EOS]", "<image>", "person", "dances", "slowly")
FIRST_OUTPUT_ID = WORDS.index("dances")
SPECIAL_IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_CONFIG = {**LAYERS, **SPECIAL_IDS, "vocab_size": len(WORDS)}
VISION_CONFIG = {**LAYERS, "image_size": 32, "patch_size": 16}
CHAT_TEMPLATE = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}"


def create_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        **{f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "bos", "eos")},
        extra_special_tokens={"image_token": "<image>"},
    )


def create_blip():
    config = transformers.BlipConfig(
        text_config=TEXT_CONFIG | {"sep_token_id": 3}, vision_config=VISION_CONFIG
    )
    image_processor = transformers.BlipImageProcessor(size={"height": 32, "width": 32})
    processor = transformers.BlipProcessor(image_processor, create_tokenizer())
    model = transformers.BlipForConditionalGeneration(config)
    model.text_decoder.cls.predictions.bias.data[FIRST_OUTPUT_ID:] = 100
    return model, processor


def create_llava():
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**TEXT_CONFIG),
        vision_config=transformers.CLIPVisionConfig(**VISION_CONFIG),
        image_token_index=WORDS.index("<image>"),
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        create_tokenizer(),
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.generation_config.suppress_tokens = list(range(FIRST_OUTPUT_ID))
    return model, processor


def write_model(directory, create_model):
    """Write a model that generates only the words "dances" and "slowly", which are not in the prompt."""
    torch.manual_seed(0)
    model, processor = create_model()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


@pytest.mark.parametrize("create_model", [create_blip, create_llava])
def test_caption_is_the_generated_text_without_the_prompt(create_model, manifest, ingested_dataset, tmp_path):
    extractor = create_caption_extractor(write_model(tmp_path, create_model))
    extractor.fetch_weights()
    clip = VideoClip.from_clip_row(read_clip_rows(ingested_dataset)[0], manifest.with_name("first.mp4"), 64)
    words = extractor.load_extractor()(clip.truncate_frames(3))["caption"].split()
    assert len(words) == 60
    assert set(words) <= {"dances", "slowly"}


def test_model_of_another_task_is_refused(tmp_path):
    transformers.Dinov2Config().save_pretrained(tmp_path)
    with pytest.raises(Tiktok3kError, match=r"must be an image-text-to-text model, .* is a dinov2"):
        create_caption_extractor(str(tmp_path)).fetch_weights()


def test_version_depends_on_the_model():
    assert create_caption_extractor("lab/a").version != create_caption_extractor("lab/b").version
