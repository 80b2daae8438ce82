"""The registry of feature extractors: plugins that compute per-clip values, such as embeddings."""

from tiktok3k.features.base import FeatureExtractor
from tiktok3k.registry import Registry


class _ExtractorRegistry(Registry[FeatureExtractor]):
    def load_plugin(self, name: str) -> FeatureExtractor:
        """Also accept `caption=MODEL`, where MODEL is a captioning model's Hugging Face id or directory."""
        prefix, _, model_name = name.partition("=")
        if prefix != "caption":
            return super().load_plugin(name)
        from tiktok3k.features.caption import create_caption_extractor

        return create_caption_extractor(model_name)


FEATURE_EXTRACTORS = _ExtractorRegistry(
    "feature extractor", FeatureExtractor, "tiktok3k.features", {"dinov2": "tiktok3k.features.dinov2:DINOV2"}
)
