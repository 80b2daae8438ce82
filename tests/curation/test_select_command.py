"""`tiktok3k select`: tags, captions, `--where`, `--balance`, `--dry-run` and the summary of changes."""

import logging
import shlex
import shutil
from dataclasses import replace

import pytest

from curation.catalog_builder import rebuild_catalog
from curation.ingest import run_ingest
from curation.select import tags
from curation.select.captions import compose_caption
from curation.select.decisions import ReviewDecision
from curation.select.rules import SelectionRules
from curation.summary import format_filter_rules
from tests.support import SYNTHETIC_RULES, read_clip_rows
from tiktok3k.cli import create_app
from tiktok3k.cluster.slurm import SlurmOptions
from tiktok3k.dataset import catalog
from tiktok3k.dataset.embeddings import read_clip_embeddings
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tables import read_table, write_table
from tiktok3k.errors import Tiktok3kError
from tiktok3k.features.store import FeatureStore, get_feature_key
from tiktok3k_app.commands.remove import SourceQuery, run_remove
from tiktok3k_app.commands.select import run_select


@pytest.fixture
def directory(ingested_dataset_copy):
    """A dataset whose first three clips are kept, and last 5, 4.5 and 4 seconds."""
    return DatasetDirectory.from_path(ingested_dataset_copy)


@pytest.fixture
def run_select_flags(directory, capsys):
    """Return a function that runs `select` in this process with shell-quoted flags, and returns stdout."""

    def run_flags(flags=""):
        capsys.readouterr()
        arguments = parse_arguments(run_select, [str(directory.root), *shlex.split(flags)])
        run_select(*arguments.args, **arguments.kwargs)
        return capsys.readouterr().out

    return run_flags


@pytest.fixture
def ingest_rows(manifest, directory, tmp_path):
    """Return a function that replaces the dataset's manifest with its arguments."""
    path = shutil.copytree(manifest.parent, tmp_path / "videos") / "manifest.csv"
    shutil.rmtree(directory.inputs_directory)
    shutil.rmtree(directory.catalog_directory)

    def ingest_lines(*lines):
        path.write_text("\n".join(lines))
        run_ingest(str(path), dataset=directory.root, rules=SelectionRules(**SYNTHETIC_RULES))

    return ingest_lines


@pytest.fixture
def encoded_texts(directory, monkeypatch):
    """Replace the text encoder with one that maps a value `clipN` to that clip's embedding."""
    embeddings, texts = read_clip_embeddings(directory, read_column(directory, "clip_id")), []

    class ClipTextEncoder:
        def embed_texts(self, prompts):
            texts.extend(prompts)
            return embeddings[[int(prompt[-1]) for prompt in prompts]]

    monkeypatch.setattr(tags, "TextEncoder", ClipTextEncoder)
    tags._embed_prompts.cache_clear()
    yield texts
    tags._embed_prompts.cache_clear()


def parse_arguments(command, arguments):
    app = create_app("tiktok3k")
    app.default(command)
    return app.parse_args(arguments, exit_on_error=False)[1]


def read_column(directory, name):
    return [clip[name] for clip in read_clip_rows(directory.root)[:3]]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.root.rglob("*") if path.is_file()}


def approve_clip(directory, index):
    clip = read_clip_rows(directory.root)[index]
    ReviewDecision(**{x: clip[x] for x in ("source_id", "start_s", "end_s")}, verdict="keep").write_file(
        directory
    )


def get_undo_flags(output):
    [command] = [line for line in output.splitlines() if "To undo it" in line]
    return command[command.index(" --") :]


def edit_catalog(directory, dropped_columns=(), **metadata):
    table, stored = read_table(path := directory.catalog_directory / catalog.CLIPS_FILE)
    write_table(path, table.drop_columns(list(dropped_columns)), stored | metadata)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "a person dances ballet outdoors, full body, static camera"),
        ({"genre_confidence": 0.3, "camera_confidence": 0.5}, "a person dances outdoors, full body"),
        ({"genre": None, "setting": None, "framing": "upper"}, "a person dances, upper body, static camera"),
        ({"genre": "Tap", "setting": "beach"}, "a person tap dances, beach, full body, static camera"),
    ],
)
def test_caption_has_only_confident_tags(overrides, expected):
    clip = {"genre": "ballet", "setting": "outdoor", "camera": "static", "framing": "full"}
    clip |= {f"{name}_confidence": 0.9 for name in catalog.TAG_NAMES}
    assert compose_caption(clip | overrides) == expected


def test_manifest_tags_replace_predictions(directory, ingest_rows):
    ingest_rows("url", "third.mp4")
    [predicted] = read_clip_rows(directory.root)
    ingest_rows(
        "url,genre,setting,camera,caption",
        *("first.mp4,waltz,stage,moving,", "second.mp4,tap,,,my text", "third.mp4,,,,"),
    )
    first, second, third = read_clip_rows(directory.root)
    assert first["caption"] == "a person dances waltz on a stage, full body, moving camera"
    assert [first[f"{name}_confidence"] for name in catalog.TAG_NAMES] == [1, 1, 1]
    assert (second["genre"], second["caption"]) == ("tap", "my text")
    assert read_column(directory, "caption_origin") == ["tags", "manifest", "tags"]
    assert all(third[name] == predicted[name] for name in ("genre", "genre_confidence", "setting"))
    assert "caption" not in third["provenance"]


def test_model_captions_replace_only_generated_ones(directory, run_select_flags, caplog):
    keys = list(map(get_feature_key, read_clip_rows(directory.root, kept=True)))
    first_store = FeatureStore(directory, "caption", "lab:CAPTION", 1)
    for store in (first_store, replace(first_store, version=2)):
        store.write_extractor_record()
        for key in keys:
            store.write_features(key, {"caption": f"version {store.version}"})
        run_select_flags()
        assert read_column(directory, "caption")[1:] == ["a slow sway", f"version {store.version}"]
    store.get_path(keys[2]).write_text("corrupt")
    run_select_flags()  # the catalog has the caption, so the file is not opened
    assert read_column(directory, "caption_origin") == ["manifest", "manifest", "model"]
    edit_catalog(directory, caption_version=None)
    run_select_flags()
    assert read_column(directory, "caption_origin")[2] == "tags"
    assert "verify" in caplog.text


def test_tag_lists_are_stored_with_their_embeddings(directory, run_select_flags, encoded_texts):
    provenance = read_column(directory, "provenance")
    run_select_flags("--tag outfit=clip0,clip1,clip2")
    tags._embed_prompts.cache_clear()
    run_select_flags("--tag genre=clip1,clip0 --where \"outfit <> 'clip1'\"")
    tags._embed_prompts.cache_clear()
    run_select_flags()
    assert len(encoded_texts) == 5
    assert read_column(directory, "outfit") == ["clip0", "clip1", "clip2"]
    assert all(1 / 3 < confidence <= 1 for confidence in read_column(directory, "outfit_confidence"))
    assert read_column(directory, "genre")[:2] == ["clip0", "clip1"]
    assert read_column(directory, "kept") == [True, False, True]
    assert read_column(directory, "provenance") == provenance
    assert {clip["outfit"] for clip in read_clip_rows(directory.root) if not clip["framing"]} == {None}
    run_select_flags("--tag outfit=none --where none")
    assert "outfit" not in read_clip_rows(directory.root)[0]
    assert catalog.read_stored_rules(directory)["tag"] == ["genre=clip1,clip0"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tag outfit=dress", "two or more values"),
        ("--tag Outfit=a,b", "lowercase letters"),
        ("--tag quality=a,b", "reserved"),
        ("--tag creator=a,b", "reserved"),
        ("--tag age_group=a,b", "does not predict age"),
        ("--where 'quality >'", "is invalid"),
        ("--where 'qualty > 1'", "The columns are: .*studio"),
        ("--where quality", "must be a BOOLEAN"),
        ("--where ' '", "is empty"),
        ("--target 2 --balance genr", "must be among genre, .*studio.*got 'genr'"),
        ("--max-per-creator 0", "at least 1"),
    ],
)
def test_invalid_flag_changes_nothing(directory, run_select_flags, flags, message):
    run_select_flags()
    files = read_files(directory)
    with pytest.raises(Exception, match=message):
        run_select_flags(flags)
    assert read_files(directory) == files


def test_flags_reach_the_slurm_job_after_the_encoder_is_fetched(
    manifest, directory, encoded_texts, monkeypatch
):
    commands = []
    monkeypatch.setattr(
        SlurmOptions, "submit_job", lambda _, script, command, *rest: commands.append(command)
    )
    rules = SelectionRules(
        tag=("a=none", "b=clip0,clip1"), where="genre = 'tap'", balance=("genre", "b"), max_per_creator=None
    )
    run_ingest(
        str(manifest),
        dataset=directory.root,
        offline=True,
        rules=rules,
        slurm_options=SlurmOptions(slurm=True),
    )
    assert len(encoded_texts) == 2
    stored = {"tag": ["a=x,y", "c=x,y"], "max_per_creator": 2}
    job_rules = parse_arguments(run_ingest, commands[0][1:]).arguments["rules"].apply_to(stored)
    assert job_rules == replace(rules, tag=("b=clip0,clip1", "c=x,y"))


def test_where_is_stored_and_can_be_undone(directory, run_select_flags):
    run_select_flags("--where \"creator <> 'bo_moves'\"")
    output = run_select_flags("--where \"studio = 'north' OR caption LIKE '%sway'\"")
    assert "1 clip gained, 1 lost" in output
    assert "1  lost: does not match --where" in output
    assert "Changed" not in run_select_flags()
    assert read_column(directory, "reasons") == [[], [], ["where_mismatch"]]
    run_select_flags(get_undo_flags(output))
    assert read_column(directory, "reasons") == [[], ["where_mismatch"], []]
    run_select_flags("--where none")
    assert "where" not in catalog.read_stored_rules(directory)


def test_removal_succeeds_if_it_deletes_a_column_of_the_rules(directory, run_select_flags, caplog):
    run_select_flags("--where \"studio = 'north' OR creator = 'cy_steps'\" --target 5 --balance studio")
    run_remove(directory.root, query=SourceQuery(clip=(read_column(directory, "clip_id")[0],)), yes=True)
    assert read_column(directory, "reasons")[:2] == [["where_mismatch"], []]
    assert "--where none" in caplog.text


def test_balance_keeps_one_clip_of_each_cell_and_lists_short_cells(directory, ingest_rows, run_select_flags):
    ingest_rows("url,genre,setting", "first.mp4,tap,stage", "second.mp4,Tap,stage", "third.mp4,waltz,indoor")
    output = run_select_flags("--target 2 --balance genre setting")
    assert {clip["genre"].lower() for clip in read_clip_rows(directory.root, kept=True)} == {"tap", "waltz"}
    assert "2 of 4 cells below 1 clip\n         0  tap / indoor\n         0  waltz / stage" in output
    assert "no effect without --target" in run_select_flags("--target none")


@pytest.mark.parametrize("scorer_version", [{}, {"scorer_version": 1}])
def test_dry_run_predicts_the_selection_and_writes_nothing(directory, run_select_flags, scorer_version):
    edit_catalog(directory, **scorer_version)
    files, flags = (
        read_files(directory),
        "--min-seconds 2 --max-seconds 4.6 --where \"creator <> 'bo_moves'\"",
    )
    preview = run_select_flags(f"{flags} --dry-run")
    assert read_files(directory) == files
    assert "Would change: 2 clips gained, 2 lost" in preview
    assert run_select_flags(flags).startswith(
        preview.partition("Dry run")[0].replace("Would change", "Changed")
    )


def test_approval_holds_against_content_rules_and_where(directory, run_select_flags):
    approve_clip(directory, 1)
    run_select_flags("--min-real-score 1 --min-dance-score 1 --where false")
    rejected = ["not_real_person", "not_dance_content", "where_mismatch"]
    assert read_column(directory, "reasons") == [rejected, [], rejected]


def test_first_content_scores_are_reported_with_flags_that_undo_them(directory, run_select_flags, caplog):
    approve_clip(directory, 0)
    rules = {
        x: value for x, value in catalog.read_stored_rules(directory).items() if x not in SYNTHETIC_RULES
    }
    edit_catalog(directory, ["dance_score", "real_score"], rules=rules)  # as release 0.1.0 wrote it
    with caplog.at_level(logging.INFO):
        rebuild_catalog(directory, SelectionRules())
    assert read_column(directory, "kept") == [True, False, False]
    assert "0 clips gained, 2 lost" in caplog.text
    assert "for the first time" in caplog.text
    assert "2 clips gained, 0 lost" in run_select_flags(get_undo_flags(caplog.text))


def test_rules_of_a_later_release_are_readable_but_not_ignored(directory, run_select_flags):
    edit_catalog(directory, rules=catalog.read_stored_rules(directory) | {"min_tempo": 90})
    assert "--min-tempo=90" in format_filter_rules(directory)
    with pytest.raises(Tiktok3kError, match=r"--min-tempo.*upgrade"):
        run_select_flags()
    run_select_flags("--reset-rules")
    assert not {"min_tempo", "tag", "where", "balance"} & catalog.read_stored_rules(directory).keys()
