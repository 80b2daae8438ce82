"""Sets each segment's caption: the manifest's, or else a captioning model's, or else one from its tags.

A segment is a candidate clip, and the catalog is the dataset's table of them. The manifest is the user's list
of inputs. A tag is a predicted category, such as the dance genre or the setting (location). The framing is
how much of the body is visible. A source is an input video.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from curation.select.plugin_verdicts import open_feature_store
from curation.select.records import Segment
from tiktok3k.dataset import catalog
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.records import SourceRow
from tiktok3k.errors import CorruptDataError

if TYPE_CHECKING:
    from tiktok3k.features.store import FeatureStore

logger = logging.getLogger(__name__)

MIN_CAPTION_CONFIDENCE = 0.6
"""A caption omits a tag with a lower confidence."""
CAPTION_FEATURE = "caption"
"""The name of the feature extractor whose results become captions, and of its text feature."""
VERSION_METADATA_KEY = "caption_version"

_GENRE_PHRASES = {
    "breaking": "breakdances",
    "k-pop": "dances K-pop",
    "social media": "does a social media dance",
    "classical indian": "does a classical Indian dance",
    "bollywood": "does a Bollywood dance",
    "contemporary": "does a contemporary dance",
    "folk": "does a folk dance",
    "latin": "does a Latin dance",
    "belly": "belly dances",
    "shuffle": "shuffle dances",
    "tap": "tap dances",
}
"""Any other genre is the object of "dances"."""
_SETTING_PHRASES = {
    "indoor": " indoors",
    "outdoor": " outdoors",
    "studio": " in a studio",
    "stage": " on a stage",
}
_FRAMING_PHRASES = {
    "full": "full body",
    "knees": "from the knees up",
    "upper": "upper body",
    "face": "close-up",
}


def assign_captions(
    dataset: DatasetDirectory, clips: Sequence[Segment], sources: Sequence[SourceRow]
) -> int | None:
    """Set `caption` and `caption_origin`. Return the version of the captioning extractor, if one has run."""
    version, model_captions = _read_model_captions(dataset, clips)
    for clip in clips:
        if caption := sources[clip["source_row"]]["caption"]:
            clip["caption"], clip["caption_origin"] = caption, "manifest"
        elif caption := model_captions.get(clip["clip_id"]):
            clip["caption"], clip["caption_origin"] = caption, "model"
        elif not clip["frame_reason"]:  # not rejected for unusable frames, such as blank ones
            clip["caption"], clip["caption_origin"] = compose_caption(clip), "tags"
    return version


def compose_caption(clip: Mapping[str, Any]) -> str:
    """Return a text such as "a person dances ballet outdoors, full body, static camera"."""
    return _format_caption(
        _get_confident_tag(clip["genre"], clip["genre_confidence"]),
        _get_confident_tag(clip["setting"], clip["setting_confidence"]),
        _get_confident_tag(clip["camera"], clip["camera_confidence"]),
        clip["framing"],
    )


def _get_confident_tag(value: str | None, confidence: float) -> str | None:
    return value if value and confidence >= MIN_CAPTION_CONFIDENCE else None


@cache
def _format_caption(genre: str | None, setting: str | None, camera: str | None, framing: str) -> str:
    action = _GENRE_PHRASES.get(genre.lower(), f"dances {genre}") if genre else "dances"
    location = _SETTING_PHRASES.get(setting.lower(), f", {setting}") if setting else ""
    camera_phrase = f", {camera} camera" if camera else ""
    return f"a person {action}{location}, {_FRAMING_PHRASES[framing]}{camera_phrase}"


def _read_model_captions(
    dataset: DatasetDirectory, clips: Sequence[Segment]
) -> tuple[int | None, dict[str, str | None]]:
    """Return the extractor's version, and its captions by clip id. Corrupt files only log a warning."""
    if not (dataset.features_directory / CAPTION_FEATURE).exists():
        return None, {}
    from tiktok3k.features.store import get_feature_key

    try:
        store = open_feature_store(dataset, CAPTION_FEATURE)
        stored_keys = store.list_keys() if store else set()
    except CorruptDataError as error:
        logger.warning(f"The captions of the model are not used: {error}")
        return None, {}
    if store is None:
        return None, {}
    cached = _read_catalog_captions(dataset, store.version)
    return store.version, {
        clip["clip_id"]: cached.get(clip["clip_id"]) or _read_caption(store, key)
        for clip in clips
        if (key := get_feature_key(clip)) in stored_keys
    }


def _read_catalog_captions(dataset: DatasetDirectory, version: int) -> dict[str, str]:
    """Return the captions of that `version` in the catalog, which saves opening one file for each clip."""
    if catalog.read_clips_metadata(dataset).get(VERSION_METADATA_KEY) != version:
        return {}
    rows = catalog.read_clips(dataset, ["clip_id", "caption", "caption_origin"]).to_pylist()
    return {row["clip_id"]: row["caption"] for row in rows if row["caption_origin"] == "model"}


def _read_caption(store: FeatureStore, key: str) -> str | None:
    try:
        caption = store.read_features(key).get(CAPTION_FEATURE)
    except (CorruptDataError, FileNotFoundError) as error:
        logger.warning(f"A caption of the model is not used: {error}")
        return None
    return caption if isinstance(caption, str) else None
