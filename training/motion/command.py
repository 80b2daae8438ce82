"""`tiktok3k train-motion`: trains the model that turns a text prompt into a keypoint sequence.

An annotation set is one pose model's output, and a snapshot is a saved list of a dataset's clips. A shard is
a WebDataset tar file of clips.
"""

from pathlib import Path

from tiktok3k.errors import require
from tiktok3k.formatting import format_count
from tiktok3k.options import require_in_range


def run_train_motion(
    dataset: str,
    /,
    *,
    out: Path = Path("runs/motion"),
    steps: int = 3000,
    seed: int = 0,
    annotations: str | None = None,
    snapshot: str | None = None,
) -> None:
    """Train a text-to-motion model on the training clips' keypoints and their caption, genre or title.

    Args:
        dataset: The dataset's directory or fsspec URL.
        out: The output directory for the model. `animate RUN --prompt` reads RUN/motion.
        steps: The number of optimizer steps.
        seed: The random seed for initialization and sampling.
        annotations: The annotation set that supplies the keypoints. Default: the unnamed set.
        snapshot: Take the clips and splits from this snapshot of the dataset.
    """
    from tiktok3k.shards.shard_reader import ShardReader
    from training.dataset_usage import record_training_videos
    from training.motion.model import MODEL_FILE_NAME
    from training.motion.trainer import read_examples, train_motion_model

    require_in_range(1, steps=steps)
    require_in_range(0, seed=seed)
    require(
        not (out / MODEL_FILE_NAME).exists(),
        f"--out {out} already contains a motion model; choose another --out",
    )
    examples = read_examples(dataset, annotations, snapshot)
    # Records in the dataset which of its videos the model in `out` is trained on.
    record_training_videos(dataset, ShardReader(dataset, annotations=annotations, snapshot=snapshot), out)
    train_motion_model(examples, steps, seed).save_weights(out)
    labeled_count = sum(bool(example.texts) for example in examples)
    print(f"Learned from {format_count(len(examples), 'clip')}, {labeled_count:,} with text")
    print(f"Next: tiktok3k animate {out} --prompt 'Dance!' --pose-only --out dance.mp4")
