"""Whether the text-to-motion model generates the correct move for held-out prompts."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import measure_cost, report_metric
from tiktok3k.body.keypoints import BODY_EDGES, INDEX
from tiktok3k.cli import run_command
from tiktok3k.synthetic.datasets import iter_ground_truth_frames, write_shards
from tiktok3k.synthetic.motion import ProceduralMotion
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene
from tiktok3k.video.geometry import Size
from training.match.align import align_sequences
from training.motion.bones import CANVAS_SIZE, FPS
from training.motion.command import run_train_motion
from training.motion.model import MotionModel
from training.motion.text import TextEncoder

_TRAINING_FPS = 12
_GENERATED_DURATION_S = 4
_REFERENCE_SEED = 999
_TORSO_SIDES = [{INDEX[f"{side}_shoulder"], INDEX[f"{side}_hip"]} for side in ("left", "right")]


class MoveSpec(NamedTuple):
    """A periodic move, and its descriptions."""

    oscillations: dict[str, tuple[float, float]]
    """The mean and the amplitude of each joint angle, in radians. `left_` restricts one to that side."""
    captions: tuple[str, ...]
    held_out_prompts: tuple[str, ...]


MOVES = {
    "wave": MoveSpec(
        {"left_shoulder_abduction": (1.5, 0.1), "left_elbow_flexion": (1.4, 0.6)},
        ("wave hello", "waving one hand", "a friendly wave", "greet someone with a hand wave"),
        ("she waves goodbye", "say hi by waving", "give the crowd a wave"),
    ),
    "point": MoveSpec(
        {"left_shoulder_abduction": (1.45, 0.15), "left_elbow_flexion": (0, 0)},
        ("point to the side", "pointing at something", "point a finger sideways", "show the way by pointing"),
        ("he points over there", "point at the door", "indicate a direction with one finger"),
    ),
    "knee lift": MoveSpec(
        {"left_hip_abduction": (0.7, 0.6), "left_hip_flexion": (0.5, 0.5), "left_knee_flexion": (1.1, 1.1)},
        ("knee lift", "raise one knee", "lifting the knee high", "high knees"),
        ("bring your knee up", "she lifts her knee", "pull a knee to the chest"),
    ),
    "arms up": MoveSpec(
        {"shoulder_abduction": (2.75, 0.2), "elbow_flexion": (0.2, 0.1)},
        ("arms up", "raise both arms overhead", "hands in the air", "reach up to the sky"),
        ("put your hands up", "lift both arms above the head", "stretch the arms to the ceiling"),
    ),
    "jumping jacks": MoveSpec(
        {"shoulder_abduction": (1.5, 1.3), "hip_abduction": (0.25, 0.22)},
        ("jumping jacks", "star jumps", "do jumping jacks", "jump with arms and legs apart"),
        ("a set of star jumps", "he does some jumping jacks", "jumping exercise"),
    ),
    "lean": MoveSpec(
        {"torso_roll": (0, 0.5)},
        ("lean from side to side", "sway the torso", "bend left and right", "swaying body"),
        ("she sways gently", "tilt the upper body sideways", "leaning left then right"),
    ),
    "flex": MoveSpec(
        {"shoulder_abduction": (1.5, 0.05), "elbow_flexion": (1.9, 0.4)},
        ("flex the biceps", "show off your muscles", "a bodybuilder pose", "flexing both arms"),
        ("he flexes his muscles", "pose like a strongman", "double biceps"),
    ),
    "hands on hips": MoveSpec(
        {"shoulder_abduction": (0.75, 0.05), "elbow_flexion": (-1.5, 0.1), "torso_roll": (0, 0.06)},
        ("hands on hips", "stand with hands on the waist", "arms akimbo", "rest both hands on the hips"),
        ("put your hands on your hips", "she holds her waist", "fists on the hips"),
    ),
}
_REST_ANGLES = {
    "pelvis_yaw": 0,
    "torso_roll": 0,
    "head_roll": 0,
    "shoulder_abduction": 0.15,
    "shoulder_flexion": 0.05,
    "elbow_flexion": 0.05,
    "hip_abduction": 0.08,
    "hip_flexion": 0,
    "knee_flexion": 0,
}


class PeriodicMotion(ProceduralMotion):
    """The move `name` of `MOVES`, with a random frequency, amplitude and phase, plus weak random motion."""

    def __init__(self, name: str, seed: int) -> None:
        super().__init__(seed, energy=0.06)
        self._oscillations = MOVES[name].oscillations
        random = np.random.default_rng(seed)
        self._move_hz, self._move_scale, self._move_phase = random.uniform([0.6, 0.85, 0], [1, 1.1, 1])
        self._static_angles = ProceduralMotion(seed, energy=0).compute_joint_angles(0)

    def compute_joint_angles(self, time_s: float) -> list[dict[str, float]]:
        """Return the angles of the left side and of the right side, in radians."""
        wave = self._move_scale * np.sin(2 * np.pi * (self._move_hz * time_s + self._move_phase))
        sides = zip(
            ("left_", "right_"), super().compute_joint_angles(time_s), self._static_angles, strict=True
        )
        result = []
        for prefix, random_angles, static_angles in sides:
            angles = {}
            for name, rest_angle in _REST_ANGLES.items():
                mean, amplitude = self._oscillations.get(
                    prefix + name, self._oscillations.get(name, (rest_angle, 0))
                )
                angles[name] = mean + amplitude * wave + random_angles[name] - static_angles[name]
            result.append(angles)
        return result


def write_moves(dataset: Path, clip_count: int = 8, duration_s: int = 4) -> None:
    """Write shards with `clip_count` captioned clips of each move, each `duration_s` long."""
    clips, metadata = {}, {}
    for move_index, (name, spec) in enumerate(MOVES.items()):
        for clip_index in range(clip_count):
            clip_id, seed = f"{move_index}x{clip_index}", len(clips)
            scene = SyntheticScene(
                seed, [SyntheticDancer(seed, motion=PeriodicMotion(name, seed))], Size(48, 64)
            )
            clips[clip_id] = iter_ground_truth_frames(scene, _TRAINING_FPS * duration_s, _TRAINING_FPS)
            metadata[clip_id] = {"caption": spec.captions[clip_index % len(spec.captions)]}
    write_shards(dataset, clips, _TRAINING_FPS, lambda clip_id: ("train", metadata[clip_id]))


def find_nearest_move(keypoints: np.ndarray, references: dict[str, np.ndarray]) -> str:
    """Return the name in `references` whose keypoints best match `keypoints` after time warping."""
    return max(
        references,
        key=lambda name: align_sequences(keypoints, references[name], FPS).scores["joint"]["warped"],
    )


def build_reference_moves() -> dict[str, np.ndarray]:
    """Return reference keypoints [frame_count, 308, 3] for each move."""
    dancers = {name: SyntheticDancer(0, motion=PeriodicMotion(name, _REFERENCE_SEED)) for name in MOVES}
    times_s = [index / FPS for index in range(_GENERATED_DURATION_S * FPS)]
    return {
        name: np.array([dancer.compute_keypoints(time_s, CANVAS_SIZE) for time_s in times_s])
        for name, dancer in dancers.items()
    }


def compute_bone_variation(keypoints: np.ndarray) -> float:
    """Return the largest range of a bone's length over its mean. The torso's sides are not rigid bones."""
    confidence, xy = keypoints[0, :, 2], keypoints[..., :2]
    bones = [edge for edge in BODY_EDGES if confidence[list(edge)].all() and set(edge) not in _TORSO_SIDES]
    lengths = np.linalg.norm(np.diff(xy[:, bones], axis=2), axis=-1)
    return float((np.ptp(lengths, axis=0) / lengths.mean(0)).max())


def main(seed_count: int = 3) -> None:
    """Train on synthetic moves, and generate SEED_COUNT motions for each held-out prompt."""
    with tempfile.TemporaryDirectory() as directory:
        write_moves(Path(directory))
        cost = measure_cost(lambda: run_train_motion(directory, out=Path(directory)))
        report_metric("Training", cost.wall_s, max_value=300, unit=" s")
        model = MotionModel.from_directory(Path(directory))
    text_encoder, references = TextEncoder(), build_reference_moves()
    is_correct, bone_variations, seed_differences_px = [], [], []
    for name, spec in MOVES.items():
        for prompt in spec.held_out_prompts:
            motions = [
                model.generate_keypoints(prompt, _GENERATED_DURATION_S, seed, text_encoder)
                for seed in range(seed_count)
            ]
            predictions = [find_nearest_move(keypoints, references) for keypoints in motions]
            is_correct += [prediction == name for prediction in predictions]
            bone_variations += map(compute_bone_variation, motions)
            seed_differences_px.append(np.abs(motions[0] - motions[-1]).max())
            if set(predictions) != {name}:
                print(f"incorrect: {prompt!r} generated {predictions}")
    report_metric(f"Correct moves, of {len(is_correct)}", 100 * np.mean(is_correct), min_value=90, unit="%")
    report_metric("Bone length variation", 100 * max(bone_variations), max_value=1, unit="%")
    report_metric("Minimum difference between two seeds", min(seed_differences_px), unit=" px")


if __name__ == "__main__":
    run_command("python -m benchmarks.motion", main)
