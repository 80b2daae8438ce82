"""The 29 body-part classes of Meta's Sapiens2, which all annotations use."""

_BILATERAL_PARTS = ("foot", "hand", "lower_arm", "lower_leg", "shoe", "sock", "upper_arm", "upper_leg")

NAMES = (
    *("background", "apparel", "eyeglass", "face_neck", "hair"),
    *(f"left_{part}" for part in _BILATERAL_PARTS),
    "lower_clothing",
    *(f"right_{part}" for part in _BILATERAL_PARTS),
    *("torso", "upper_clothing", "lower_lip", "upper_lip", "lower_teeth", "upper_teeth", "tongue"),
)
INDEX = {name: index for index, name in enumerate(NAMES)}
_OPPOSITE_SIDES = {"left": "right", "right": "left"}
FLIP_INDICES = tuple(
    INDEX[_OPPOSITE_SIDES.get(side, side) + separator + part]
    for side, separator, part in (name.partition("_") for name in NAMES)
)
"""For each part, the index of its counterpart in a horizontally flipped image."""
