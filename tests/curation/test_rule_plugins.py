"""Rule plugins: the `--rule` flag, features, review decisions, and plugins that fail or are missing."""

import json
import sys
from dataclasses import replace
from importlib import invalidate_caches

import pytest

from curation.catalog_builder import reselect_clips
from curation.ingest import run_ingest
from curation.select.decisions import ReviewDecision, delete_decision
from curation.select.plugin_verdicts import get_reason_descriptions
from curation.select.rule_plugins import RULES
from curation.select.rules import ResetOptions, SelectionRules
from curation.select.threshold_rules import THRESHOLD_RULES
from tests.support import SYNTHETIC_RULES, read_clip_rows
from tiktok3k.cli import create_app
from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.dataset.catalog import read_stored_rules
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.errors import Tiktok3kError
from tiktok3k.features.store import FeatureStore, get_feature_key
from tiktok3k_app.commands.remove import SourceQuery, run_remove

PLUGIN_SOURCE = """
from dataclasses import replace

from curation.select.rule_plugins import Rule

BRIEF = Rule(
    reason="too_long",
    description="much longer than the minimum",
    accepts_clip=lambda clip, options: clip["end_s"] - clip["start_s"] < options.min_seconds + 0.75,
)
NOT_RED = Rule(
    reason="too_red",
    description="mostly red",
    features=("color",),
    accepts_clip=lambda clip, options: clip["features"]["color"]["name"] != "red",
)
RAISES = replace(BRIEF, accepts_clip=lambda clip, options: clip["hue"])
RETURNS_NONE = replace(BRIEF, accepts_clip=lambda clip, options: None)
RESERVED = replace(BRIEF, reason="under_age")
"""
BRIEF, NOT_RED = "lab_rules:BRIEF", "lab_rules:NOT_RED"


@pytest.fixture
def plugin_path(tmp_path, monkeypatch):
    (path := tmp_path / "site/lab_rules.py").parent.mkdir()
    path.write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(path.parent)
    yield path
    sys.modules.pop("lab_rules", None)


@pytest.fixture
def directory(ingested_dataset_copy, plugin_path):
    """A dataset whose first three clips are kept, and last 5, 4.5 and 4 seconds."""
    return DatasetDirectory.from_path(ingested_dataset_copy)


def read_reasons(directory):
    return [clip["reasons"] for clip in read_clip_rows(directory.root)[:3]]


def select_with_plugins(directory, *names):
    reselect_clips(directory, SelectionRules(rule=names))
    return read_reasons(directory)


def write_decision(directory, clip_index, verdict):
    clip = read_clip_rows(directory.root)[clip_index]
    span = {name: clip[name] for name in ("source_id", "start_s", "end_s")}
    name = ReviewDecision(**span, verdict=verdict).write_file(directory)
    reselect_clips(directory)
    return name


def uninstall_plugin(path):
    path.unlink()
    del sys.modules["lab_rules"]
    invalidate_caches()


def parse_rules(arguments):
    app = create_app("ingest")
    app.default(run_ingest)
    return app.parse_args(arguments, exit_on_error=False)[1].arguments["rules"]


def test_registry_holds_the_threshold_rules():
    assert tuple(map(RULES.load_plugin, RULES.builtins)) == THRESHOLD_RULES


def test_rule_flag_is_stored_until_it_is_replaced_or_cleared(directory):
    assert select_with_plugins(directory, BRIEF, "too_short") == [["too_long"], [], []]
    reselect_clips(directory, SelectionRules(min_seconds=3.5))
    assert read_reasons(directory) == [["too_long"], ["too_long"], []]
    assert select_with_plugins(directory, NOT_RED) == [[], [], []]
    assert read_stored_rules(directory)["rule"] == [NOT_RED]
    select_with_plugins(directory, "none")
    assert "rule" not in read_stored_rules(directory)
    select_with_plugins(directory, BRIEF)
    reselect_clips(directory, SelectionRules(**SYNTHETIC_RULES), ResetOptions(reset_rules=True))
    assert read_reasons(directory) == [[], [], []]
    with pytest.raises(Tiktok3kError, match="cannot be combined"):
        SelectionRules(rule=("none", BRIEF))


@pytest.mark.parametrize("names", [(BRIEF, NOT_RED), ()])
def test_rule_flag_reaches_the_slurm_job(manifest, directory, monkeypatch, names):
    submissions = []
    monkeypatch.setattr(
        SlurmOptions, "submit_job", lambda _, script, command, *rest: submissions.append(command[1:])
    )
    rules, slurm_options = SelectionRules(rule=names), SlurmOptions(slurm=True)
    run_ingest(str(manifest), dataset=directory.root, offline=True, rules=rules, slurm_options=slurm_options)
    assert parse_rules(*submissions).apply_to({"rule": ["stored"]}).rule == names


def test_rule_skips_clips_without_current_features(directory, caplog):
    assert select_with_plugins(directory, NOT_RED) == [[], [], []]
    assert "skipped 3 kept clips" in caplog.text
    assert f"tiktok3k features {directory} color" in caplog.text
    store = FeatureStore(directory, "color", "lab_features:COLOR", version=2)
    store.write_extractor_record()
    keys = list(map(get_feature_key, read_clip_rows(directory.root, kept=True)))
    store.write_features(keys[0], {"name": "red"})
    store.write_features(keys[1], {"name": "blue"})
    replace(store, version=1).write_features(keys[2], {"name": "red"})
    assert select_with_plugins(directory, NOT_RED) == [["too_red"], [], []]
    assert "skipped 1 kept clip " in caplog.text
    caplog.clear()
    store.write_features(keys[2], {"name": "red"})
    assert select_with_plugins(directory, NOT_RED) == [["too_red"], [], ["too_red"]]
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("brief", "unknown rule 'brief'; use one of not_dancing"),
        ("lab_rules:MISSING", "cannot import the rule"),
        ("invalid_rules:RULE", "cannot import the rule .*SyntaxError"),
        ("lab_rules:RAISES", "failed on clip .*KeyError"),
        ("lab_rules:RETURNS_NONE", "must return a bool"),
        ("lab_rules:RESERVED", "'under_age', which is already in use"),
    ],
)
def test_invalid_rule_leaves_the_catalog_unchanged(directory, plugin_path, name, message):
    plugin_path.with_name("invalid_rules.py").write_text("RULE =")
    contents = {path: path.read_bytes() for path in directory.root.glob("catalog/[cs][lo]*.parquet")}
    with pytest.raises(Tiktok3kError, match=message):
        select_with_plugins(directory, name)
    assert len(contents) == 2
    assert all(path.read_bytes() == content for path, content in contents.items())


def test_unknown_rule_stops_ingest_before_the_dataset_is_created(manifest, tmp_path):
    with pytest.raises(Tiktok3kError, match="unknown rule"):
        run_ingest(str(manifest), dataset=tmp_path / "new", rules=SelectionRules(rule=("brief",)))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("is_installed", [True, False])
def test_keep_decision_overrules_a_rule_until_it_is_undone(directory, plugin_path, caplog, is_installed):
    select_with_plugins(directory, BRIEF)
    if not is_installed:
        uninstall_plugin(plugin_path)
    name = write_decision(directory, 0, "keep")
    write_decision(directory, 1, "reject")
    assert read_reasons(directory) == [[], ["rejected"], []]
    delete_decision(directory, name)
    reselect_clips(directory)
    assert read_reasons(directory) == [["too_long"], ["rejected"], []]
    assert get_reason_descriptions(directory)["too_long"] == "much longer than the minimum"
    assert ("keeps its stored verdicts" in caplog.text) != is_installed


@pytest.mark.parametrize("is_installed", [True, False])
def test_removal_succeeds_with_a_failing_or_missing_rule(directory, plugin_path, monkeypatch, is_installed):
    reselect_clips(directory, SelectionRules(rule=(BRIEF,), min_seconds=3.5))
    if is_installed:
        monkeypatch.setattr("lab_rules.BRIEF", sys.modules["lab_rules"].RAISES)
        with pytest.raises(Tiktok3kError, match="failed on clip"):
            reselect_clips(directory)
    else:
        uninstall_plugin(plugin_path)
        with pytest.raises(Tiktok3kError, match="cannot import"):
            select_with_plugins(directory, BRIEF)
    clip_id = read_clip_rows(directory.root)[0]["clip_id"]
    run_remove(directory.root, query=SourceQuery(clip=(clip_id,)), yes=True)
    assert read_reasons(directory)[:2] == [["too_long"], []]
    assert clip_id.encode() not in (directory.catalog_directory / "clips.parquet").read_bytes()


def test_stored_rule_does_not_import_a_module_from_the_dataset(directory, plugin_path, monkeypatch, caplog):
    plugin_path.rename(directory.root / plugin_path.name)
    monkeypatch.syspath_prepend(directory.root)
    select_with_plugins(directory, BRIEF)
    del sys.modules["lab_rules"]
    reselect_clips(directory)
    assert "lab_rules" not in sys.modules
    assert "inside the dataset" in caplog.text
    assert read_reasons(directory) == [["too_long"], [], []]


def test_rule_receives_the_catalog_columns(directory, monkeypatch):
    clips = []
    rule = replace(RULES.load_plugin(BRIEF), accepts_clip=lambda clip, _: clips.append(clip) is None)
    monkeypatch.setattr("lab_rules.BRIEF", rule)
    select_with_plugins(directory, BRIEF)
    expected = read_clip_rows(directory.root)[0]
    assert clips[0].pop("features") == {}
    assert clips[0].items() <= expected.items()
    assert expected.keys() - clips[0].keys() == {"kept", "reasons", "approved", "duplicate_of", "split"}
    assert json.loads(clips[0]["provenance"])["creator"] == "ann_dances"
