import json
import logging
import os
import re
import time
from pathlib import Path

import pytest

from tests.support import run_cli
from tiktok3k.cluster.actor_pool import map_unordered
from tiktok3k.cluster.task_log import TaskLog, format_timings_and_tracebacks
from tiktok3k.cluster.tasks import ExecutorOptions, TaskOutcome, TaskResult, WorkerResources
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.diagnostics import progress
from tiktok3k.diagnostics.logs import redirect_native_stderr


def test_status_names_the_traceback_of_a_worker_until_the_task_succeeds(dataset, caplog):
    def look_up_missing_key(item, heartbeat):
        logging.getLogger("annotate.worker").warning("about to fail")
        return {}[item]

    with TaskLog(DatasetDirectory.from_path(dataset), "annotate") as task_log:
        [outcome] = map_unordered(
            lambda: look_up_missing_key, ["key"], WorkerResources(0.1), ExecutorOptions(workers=1)
        )
        task_log.record_outcome("clip", outcome)
    assert "about to fail" in caplog.text
    traceback = Path(re.search(r"traceback is (.+)", run_cli("status", dataset))[1]).read_text()
    assert "in look_up_missing_key" in traceback
    assert "KeyError: 'key'" in traceback
    with TaskLog(DatasetDirectory.from_path(dataset), "annotate") as task_log:
        task_log.record_outcome("clip", TaskOutcome("key", TaskResult("ok")))
    assert "traceback" not in str(format_timings_and_tracebacks(DatasetDirectory.from_path(dataset)))


def test_stage_timings_add_up_to_each_task(annotated_dataset):
    [path] = annotated_dataset.glob("jobs/timings/annotate-*.json")
    tasks = json.loads(path.read_text())
    assert len(tasks) == 3
    for seconds in tasks:
        stages = [seconds[stage] for stage in ("decode", "inference", "postprocess", "encode")]
        assert min(stages) > 0
        assert 0.7 * seconds["total"] < sum(stages) <= seconds["total"] + 0.01
    assert re.search(r"Last annotate, 3 tasks: decode [\d.]+ s", run_cli("status", annotated_dataset))


@pytest.mark.parametrize(("interval_s", "is_logged"), [(0.01, True), (30, False)])
def test_progress_is_logged_at_intervals_when_stderr_is_a_file(
    monkeypatch, caplog, capsys, interval_s, is_logged
):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", interval_s)
    caplog.set_level(logging.INFO)
    for _ in progress.create_progress_bar(range(3), description="Counting", unit="item"):
        time.sleep(0.02)
    assert ("Counting: 2 of 3" in caplog.text) == is_logged
    assert capsys.readouterr().err == ""


def test_verbose_and_profile_show_where_annotation_spends_its_time(ingested_dataset_copy):
    options = ["--annotator=lite", "--limit=1", "--max-height=128", "--profile", "--verbose"]
    assert re.search(r"DEBUG .* ok; decode [\d.]+ s", run_cli("annotate", ingested_dataset_copy, *options))
    [summary] = ingested_dataset_copy.glob("jobs/profiles/*/summary.txt")
    assert "pose.py" in summary.read_text()


def test_native_stderr_is_logged_at_debug_level_and_then_restored(capfd, caplog):
    caplog.set_level(logging.DEBUG, "native")
    with redirect_native_stderr(logging.getLogger("native")):
        os.write(2, b"inside\n")
    os.write(2, b"outside\n")
    assert capfd.readouterr().err == "outside\n"
    assert caplog.record_tuples == [("native", logging.DEBUG, "inside")]
