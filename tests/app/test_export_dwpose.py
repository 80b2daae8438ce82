"""The DWPose renderer. The expected values are those of DWPose's and Wan2.2's own renderers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiktok3k.body import keypoints as sapiens
from tiktok3k.body.dwpose import WAN_ANIMATE_STYLE, draw_dwpose
from tiktok3k.body.layouts import FACE, HANDS, OPENPOSE_BODY, select_points

BODY = {  # each point's x and y, and its color
    "nose": ((256, 100), (255, 0, 0)),
    "right_shoulder": ((196, 180), (255, 170, 0)),
    "right_elbow": ((140, 240), (255, 255, 0)),
    "right_wrist": ((90, 300), (170, 255, 0)),
    "left_shoulder": ((316, 180), (85, 255, 0)),
    "left_elbow": ((372, 240), (0, 255, 0)),
    "left_wrist": ((422, 300), (0, 255, 85)),
    "right_hip": ((216, 400), (0, 255, 170)),
    "right_knee": ((206, 520), (0, 255, 255)),
    "right_ankle": ((196, 640), (0, 170, 255)),
    "left_hip": ((296, 400), (0, 85, 255)),
    "left_knee": ((306, 520), (0, 0, 255)),
    "left_ankle": ((316, 640), (85, 0, 255)),
    "right_eye": ((226, 60), (170, 0, 255)),
    "left_eye": ((286, 60), (255, 0, 255)),
    "right_ear": ((176, 80), (255, 0, 170)),
    "left_ear": ((336, 80), (255, 0, 85)),
}
POSITIONS = {"neck": (256, 180), **{name: position for name, (position, _) in BODY.items()}}
LIMB_COLORS = {
    ("neck", "right_shoulder"): (153, 0, 0),
    ("neck", "left_shoulder"): (153, 51, 0),
    ("right_shoulder", "right_elbow"): (153, 102, 0),
    ("right_elbow", "right_wrist"): (153, 153, 0),
    ("left_shoulder", "left_elbow"): (102, 153, 0),
    ("left_elbow", "left_wrist"): (51, 153, 0),
    ("neck", "right_hip"): (0, 153, 0),
    ("right_hip", "right_knee"): (0, 153, 51),
    ("right_knee", "right_ankle"): (0, 153, 102),
    ("neck", "left_hip"): (0, 153, 153),
    ("left_hip", "left_knee"): (0, 102, 153),
    ("left_knee", "left_ankle"): (0, 51, 153),
    ("neck", "nose"): (0, 0, 153),
    ("nose", "right_eye"): (51, 0, 153),
    ("right_eye", "right_ear"): (102, 0, 153),
    ("nose", "left_eye"): (153, 0, 153),
    ("left_eye", "left_ear"): (153, 0, 102),
}
BLACK, BLUE = (0, 0, 0), (0, 0, 255)


def build_keypoints(positions=POSITIONS, **confidences):
    keypoints = np.zeros((308, 3), np.float32)
    for name, position in positions.items():
        keypoints[sapiens.INDEX[name]] = (*position, confidences.get(name, 1))
    return keypoints


def draw_image(keypoints, scale=1, **options):
    canvas = np.zeros((768 * scale, 512 * scale, 3), np.uint8)
    return draw_dwpose(keypoints * (scale, scale, 1), canvas, **options)


def get_color(image, *positions):
    """Return the color at the mean of `positions`, which are names or coordinates."""
    x, y = np.mean([POSITIONS.get(position, position) for position in positions], 0).astype(int)
    return tuple(image[y, x].tolist())


def test_body_has_dwposes_limbs_and_colors():
    image = draw_image(build_keypoints())
    assert {limb: get_color(image, *limb) for limb in LIMB_COLORS} == LIMB_COLORS
    # The hands are drawn last, and each starts at its wrist.
    point_colors = {name: BLUE if "wrist" in name else color for name, (_, color) in BODY.items()}
    assert {name: get_color(image, name) for name in BODY} == point_colors
    assert get_color(image, "neck") == (255, 85, 0)
    assert get_color(image, "left_hip", "right_hip") == get_color(image, "left_shoulder", "left_hip") == BLACK
    expected_colors = {BLACK, (255, 85, 0), *LIMB_COLORS.values(), *point_colors.values()}
    assert set(map(tuple, image[image.any(-1)].tolist())) | {BLACK} == expected_colors


@pytest.mark.parametrize(
    ("scale", "options", "expected_width"),
    [(1, {}, 9), (2, {}, 17), (1, {"style": WAN_ANIMATE_STYLE}, 3), (2, {"style": WAN_ANIMATE_STYLE}, 9)],
)
def test_limb_width_follows_the_short_side(scale, options, expected_width):
    image = draw_image(build_keypoints({"left_hip": (300, 400), "left_knee": (300, 600)}), scale, **options)
    assert image[500 * scale].any(-1).sum() == expected_width


def test_neck_needs_both_shoulders():
    image = draw_image(build_keypoints(left_shoulder=0.2))
    assert {get_color(image, *limb) for limb in LIMB_COLORS if "neck" in limb} == {BLACK}
    assert get_color(image, "right_shoulder", "right_elbow") != BLACK


def test_hand_bones_have_a_hue_each_and_start_at_the_wrist():
    finger_positions = [(60 + 90 * finger, 400 - 60 * joint) for finger in range(5) for joint in range(4)]
    positions = [(240, 600), *finger_positions]
    image = draw_image(build_keypoints(dict(zip(HANDS["left"], positions, strict=True))))
    assert {get_color(image, position) for position in positions} == {BLUE}
    bone_colors = {
        (0, 1): (255, 0, 0),
        (0, 9): (0, 255, 102),
        (10, 11): (0, 255, 255),
        (0, 17): (204, 0, 255),
    }
    assert {
        bone: get_color(image, *(positions[index] for index in bone)) for bone in bone_colors
    } == bone_colors
    assert get_color(image, positions[4], positions[5]) == BLACK


def test_face_points_are_white_and_symmetric():
    assert len(set(FACE)) == 52
    source_indices = {frozenset(sapiens.INDEX[name] for name in point.split()) for point in FACE}
    assert {frozenset(sapiens.FLIP_INDICES[list(indices)]) for indices in source_indices} == source_indices
    keypoints = build_keypoints({"tip_of_chin": (100, 100)})
    assert get_color(draw_image(keypoints), (103, 100)) == (255, 255, 255)
    assert not draw_image(keypoints, style=WAN_ANIMATE_STYLE).any()


def test_wan_style_has_feet_and_a_higher_threshold():
    toes = {"left_big_toe": (350, 700), "left_small_toe": (370, 700), "right_big_toe": (150, 700)}
    keypoints = build_keypoints(POSITIONS | toes, nose=0.4)
    image, dwpose_image = draw_image(keypoints, style=WAN_ANIMATE_STYLE), draw_image(keypoints)
    assert (get_color(image, (360, 700)), get_color(dwpose_image, (360, 700))) == ((200, 200, 0), BLACK)
    assert get_color(image, (150, 700)) == (100, 100, 0)
    assert get_color(image, "left_ankle", (360, 700)) == (153, 0, 51)
    assert (get_color(image, "nose"), get_color(dwpose_image, "nose")) == (BLACK, (255, 0, 0))


def test_confidence_weighting_multiplies_both_ends_of_a_limb():
    image = draw_image(build_keypoints(left_knee=0.5, left_ankle=0.5, nose=1.3), weight_by_confidence=True)
    assert get_color(image, "left_knee") == (0, 0, 127)
    assert get_color(image, "left_knee", "left_ankle") == (0, 12, 38)
    assert get_color(image, "nose") == (255, 0, 0)


@given(st.sampled_from(list(BODY)), st.floats(width=32), st.floats(width=32))
def test_any_coordinates_leave_the_other_points_intact(name, x, y):
    keypoints = build_keypoints({"tip_of_chin": (5, 5), **POSITIONS, name: (x, y)})
    image = draw_dwpose(keypoints, np.zeros((16, 16, 3), np.uint8))
    assert get_color(image, (5, 5)) == (255, 255, 255)


def test_mean_point_has_the_minimum_confidence():
    neck = select_points(build_keypoints(left_shoulder=0.5), OPENPOSE_BODY)[1]
    assert neck.tolist() == [256, 180, 0.5]
