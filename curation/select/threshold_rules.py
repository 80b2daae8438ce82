"""The built-in filter rules, which compare a clip's scores with the thresholds of `SelectionRules`."""

from curation.select.rule_plugins import Rule

_DURATION_TOLERANCE_S = 1e-3


def _meets_minimum(score: float | None, minimum: float) -> bool:
    """Accept a missing score: it is None until `tiktok3k ingest` computes the video's image embeddings."""
    return score is None or score >= minimum


NOT_DANCING = Rule(
    reason="not_dancing",
    description="not dancing",
    accepts_clip=lambda clip, options: clip["motion"] >= options.min_motion,
)
NOT_REAL_PERSON = Rule(
    reason="not_real_person",
    description="a cartoon or a rendering",
    accepts_clip=lambda clip, options: _meets_minimum(clip.get("real_score"), options.min_real_score),
)
NOT_DANCE_CONTENT = Rule(
    reason="not_dance_content",
    description="exercise, sport or another activity",
    accepts_clip=lambda clip, options: _meets_minimum(clip.get("dance_score"), options.min_dance_score),
)
TOO_SHORT = Rule(
    reason="too_short",
    description="too short",
    accepts_clip=lambda clip, options: (
        clip["end_s"] - clip["start_s"] >= options.min_seconds - _DURATION_TOLERANCE_S
    ),
)
LOW_RESOLUTION = Rule(
    reason="low_resolution",
    description="resolution too low",
    accepts_clip=lambda clip, options: min(clip["width"], clip["height"]) >= options.min_side,
)
DANCER_TOO_SMALL = Rule(
    reason="dancer_too_small",
    description="dancer too small",
    accepts_clip=lambda clip, options: clip["dancer_height"] >= options.min_dancer_height,
)
NOT_FULL_BODY = Rule(
    reason="not_full_body",
    description="not the whole body",
    accepts_clip=lambda clip, options: clip["framing"] == "full" or not options.full_body,
)
TEXT_ON_DANCER = Rule(
    reason="text_on_dancer",
    description="text over the dancer",
    accepts_clip=lambda clip, options: clip["text_on_dancer"] <= options.max_text_on_dancer,
)
BLURRY = Rule(
    reason="blurry",
    description="blurry",
    accepts_clip=lambda clip, options: clip["sharpness"] >= options.min_sharpness,
)
BADLY_EXPOSED = Rule(
    reason="badly_exposed",
    description="too dark or too bright",
    accepts_clip=lambda clip, options: options.min_brightness <= clip["brightness"] <= options.max_brightness,
)
CAMERA_MOTION = Rule(
    reason="camera_motion",
    description="too much camera motion",
    accepts_clip=lambda clip, options: clip["camera_motion"] <= options.max_camera_motion,
)

THRESHOLD_RULES = (
    *(NOT_DANCING, TOO_SHORT, NOT_REAL_PERSON, NOT_DANCE_CONTENT, LOW_RESOLUTION, DANCER_TOO_SMALL),
    *(NOT_FULL_BODY, TEXT_ON_DANCER, BLURRY, BADLY_EXPOSED, CAMERA_MOTION),
)
"""They are always on. A clip's `reasons` follow this order."""
