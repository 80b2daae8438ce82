"""The `train` command, end to end with the tiny preset."""

import csv
import json
import signal
from contextlib import suppress
from unittest.mock import Mock

import pytest
import torch

from tests.ground_truth import write_dataset
from tests.support import (
    wait_until,
)
from tests.training.helpers import (
    STEP_COUNT,
    TINY_FLAGS,
    TINY_OVERRIDES,
    read_losses,
    send_signal_to_tree,
    start_training_process,
)
from tiktok3k.errors import CorruptDataError, Tiktok3kError
from training.config import TrainingConfig
from training.train import EXIT_CODE_INTERRUPTED, run_train
from training.trainer.data_loader import iter_batches
from training.trainer.run_directory import TrainingRun


def test_run_directory_contains_expected_files(uninterrupted_run):
    assert len(read_losses(uninterrupted_run)) == STEP_COUNT
    assert {path.name for path in uninterrupted_run.glob("checkpoints/*/*")} == {
        f"{part}.safetensors" for part in ("model", "optimiser", "ema")
    }
    assert json.loads((uninterrupted_run / "run.json").read_text())["format_version"] == 1
    assert [len(list(uninterrupted_run.glob(pattern))) for pattern in ("samples/*.mp4", "logs/events*")] == [
        1,
        1,
    ]


def test_losses_are_unchanged_by_sigkill_sigterm_and_two_ranks(
    variable_length_dataset, uninterrupted_run, tmp_path
):
    arguments = [variable_length_dataset, "--out", run := tmp_path / "run"]
    expected = read_losses(uninterrupted_run)

    def wait_for_step(process, step):
        wait_until(lambda: len(read_losses(run)) >= step or not process.is_alive())
        assert process.is_alive()

    process = start_training_process(
        *arguments, *TINY_FLAGS, f"--steps={STEP_COUNT}", "--save-every=2", "--keep-checkpoints=2"
    )
    wait_for_step(process, 5)
    assert send_signal_to_tree(process, signal.SIGKILL) == -signal.SIGKILL
    checkpoint_step = TrainingRun.from_directory(run).checkpoint_steps[-1]

    process = start_training_process(*arguments, "--save-every=99", "--loader-workers=2")
    wait_for_step(process, checkpoint_step + 3)
    assert send_signal_to_tree(process, signal.SIGTERM) == EXIT_CODE_INTERRUPTED
    assert TrainingRun.from_directory(run).checkpoint_steps[1:] == [len(read_losses(run))]
    assert read_losses(run) == pytest.approx(expected[: len(read_losses(run))], rel=1e-5)

    environment = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29617"}  # as torchrun sets
    ranks = [
        start_training_process(*arguments, "--loader-workers=0", RANK=rank, LOCAL_RANK=rank, **environment)
        for rank in "01"
    ]
    for process in ranks:
        process.join(200)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    assert read_losses(run) == pytest.approx(expected, rel=2e-3)


def test_train_rejects_changed_config_changed_clips_and_nonempty_directory(
    variable_length_dataset, uninterrupted_run, tmp_path
):
    with pytest.raises(Tiktok3kError, match=r"started with --seed=0 \(got 1\)"):
        run_train(variable_length_dataset, out=uninterrupted_run, config_options=TrainingConfig(seed=1))
    write_dataset(tmp_path, {4: 4})
    with pytest.raises(Tiktok3kError, match="started with different clips"):
        run_train(str(tmp_path), out=uninterrupted_run)
    with pytest.raises(Tiktok3kError, match="is not empty"):
        run_train(variable_length_dataset, out=tmp_path, config_options=TrainingConfig(**TINY_OVERRIDES))


@pytest.mark.usefixtures("skip_validation")
def test_init_from_loads_the_trained_weights(variable_length_dataset, uninterrupted_run, tmp_path):
    run_train(
        variable_length_dataset,
        out=tmp_path,
        init_from=uninterrupted_run,
        config_options=TrainingConfig(**TINY_OVERRIDES, steps=1),
    )
    assert read_losses(tmp_path)[0] < 0.95 * read_losses(uninterrupted_run)[0]


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_checkpoint_survives_a_failed_validation(variable_length_dataset, tmp_path, monkeypatch, error):
    monkeypatch.setattr("training.trainer.validation._SAMPLE_COUNT", 1)
    monkeypatch.setattr("training.trainer.validation.generate_sample_video", Mock(side_effect=error))
    with suppress(RuntimeError):
        run_train(
            variable_length_dataset,
            out=tmp_path,
            config_options=TrainingConfig(**TINY_OVERRIDES, steps=3, save_every=2, validate_every=2),
        )
    assert TrainingRun.from_directory(tmp_path).checkpoint_steps == ([2] if error is RuntimeError else [2, 3])
    rows = list(csv.DictReader((tmp_path / "losses.csv").read_text().splitlines()))
    assert [bool(row["validation_loss"]) for row in rows[:2]] == [False, True]


@pytest.mark.parametrize("worker_count", [0, 1])
def test_data_loader_preserves_error_type_and_message(worker_count):
    message = "cannot decode clip1\nValueError: invalid header"

    def iter_samples():
        yield from ({"number": index} for index in range(3))
        raise CorruptDataError(message)

    config = TrainingConfig(batch_size=2, loader_workers=worker_count)
    batches = iter_batches(iter_samples(), config, pin_memory=False)
    assert next(batches)["number"].tolist() == [0, 1]
    with pytest.raises(CorruptDataError) as error_info:
        next(batches)
    assert str(error_info.value) == message


@pytest.mark.usefixtures("skip_validation")
def test_profile_lists_the_operators_of_a_step(variable_length_dataset, tmp_path):
    run_train(
        variable_length_dataset,
        out=tmp_path,
        profile=True,
        config_options=TrainingConfig(**TINY_OVERRIDES | {"global_batch": 1}, steps=1),
    )
    assert "convolution_backward" in (tmp_path / "profile/summary.txt").read_text()


def test_non_finite_loss_stops_training(variable_length_dataset, tmp_path):
    with pytest.raises(Tiktok3kError, match="not finite"):
        run_train(
            variable_length_dataset,
            out=tmp_path,
            config_options=TrainingConfig(**TINY_OVERRIDES, steps=9, learning_rate=1e30),
        )
    assert not TrainingRun.from_directory(tmp_path).checkpoint_steps
