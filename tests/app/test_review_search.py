"""Search from Python, from the command line and on the review page, and the page's tags."""

import json

import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import expect

from tests.app import review_support
from tests.app.review_support import load_grid, open_session, press_keys, run_server
from tests.support import read_clip_rows
from tiktok3k.dataset.catalog import CLIPS_FILE
from tiktok3k.dataset.embeddings import SEGMENT_CACHE_FILE, read_clip_embeddings
from tiktok3k.dataset.layout import DatasetDirectory
from tiktok3k.dataset.tables import read_table, write_table
from tiktok3k.errors import Tiktok3kError
from tiktok3k.search import ClipSearch
from tiktok3k_app.commands.search import run_search

browser, page = review_support.browser, review_support.page

SHIRT_QUERIES = [f"a person in a {color} shirt" for color in ("blue", "green", "yellow")]
"""A description of each synthetic dancer, in catalog order."""


def list_kept_ids(directory):
    return [clip["clip_id"] for clip in read_clip_rows(directory, kept=True)]


def list_result_ids(results):
    return results["clip_id"].to_pylist()


def update_rows(directory, file_name, clip_ids, **values):
    table, metadata = read_table(path := directory / "catalog" / file_name)
    rows = [row | values if row["clip_id"] in clip_ids else row for row in table.to_pylist()]
    write_table(path, pa.Table.from_pylist(rows, table.schema), metadata)


def test_text_finds_the_dancer_that_it_describes(ingested_dataset):
    search = ClipSearch(ingested_dataset)
    assert [list_result_ids(search.search_text(text, limit=1)) for text in SHIRT_QUERIES] == [
        [clip_id] for clip_id in list_kept_ids(ingested_dataset)
    ]


def test_similar_clips_are_sorted_by_cosine_similarity_and_filtered_before_the_limit(ingested_dataset):
    search, (first_id, *other_ids) = ClipSearch(ingested_dataset), list_kept_ids(ingested_dataset)
    results = search.search_similar(first_id)
    assert sorted(list_result_ids(results)) == sorted(other_ids)
    first, *others = read_clip_embeddings(
        DatasetDirectory.from_path(ingested_dataset), [first_id, *list_result_ids(results)]
    )
    assert results["similarity"].to_pylist() == pytest.approx(sorted(np.array(others) @ first, reverse=True))
    for clip_id, creator in zip(other_ids, ("bo_moves", "cy_steps"), strict=True):
        results = search.search_similar(first_id, limit=1, where=f"creator = '{creator}'")
        assert list_result_ids(results) == [clip_id]


def test_exclusions_hold_before_the_catalog_is_written_again(ingested_dataset_copy):
    search, clip_ids = ClipSearch(ingested_dataset_copy), list_kept_ids(ingested_dataset_copy)
    assert len(search.search_text(SHIRT_QUERIES[0])) == 3
    with open_session(ingested_dataset_copy) as session:  # it is not started, so it selects only at its end
        session.reject_clip(clip_ids[0], "no_consent")
        action_id = session.reject_clip(clip_ids[1], "other")
        assert list_kept_ids(ingested_dataset_copy) == clip_ids
        assert list_result_ids(search.search_text(SHIRT_QUERIES[0])) == clip_ids[2:]
        with pytest.raises(Tiktok3kError, match=f"no kept clip with clip_id '{clip_ids[0]}'"):
            search.search_similar(clip_ids[0])
        session.undo_action(action_id)
        assert list_result_ids(search.search_similar(clip_ids[2])) == [clip_ids[1]]


def test_command_prints_a_table_or_json(ingested_dataset, capsys):
    first_id, second_id, _ = list_kept_ids(ingested_dataset)
    run_search(ingested_dataset, SHIRT_QUERIES[1], limit=2)
    header, first_line, _ = capsys.readouterr().out.splitlines()
    assert first_line.index(second_id) == header.index("clip_id")
    assert first_line.endswith("second.mp4")
    run_search(ingested_dataset, like=first_id, where="split = 'val'", json=True)
    [row] = json.loads(capsys.readouterr().out)
    assert row["provenance"]["input"] == "third.mp4" and 0 < row["similarity"] < 1
    run_search(ingested_dataset, like=first_id, where="fps > 99")
    assert capsys.readouterr().out == "No clip matches.\n"


@pytest.mark.parametrize(
    ("arguments", "flags", "message"),
    [
        ((), {}, "either a TEXT"),
        (("ballet",), {"like": "0123"}, "not both"),
        ((" ",), {}, "text is empty"),
        (("ballet",), {"limit": 0}, "--limit must be greater than 0, got 0"),
        (("ballet",), {"where": "colour = 1"}, "--where 'colour = 1' is invalid"),
        ((), {"like": "0123"}, "no kept clip with clip_id '0123'"),
    ],
)
def test_invalid_query_is_named(ingested_dataset, arguments, flags, message):
    with pytest.raises(Tiktok3kError, match=message):
        run_search(ingested_dataset, *arguments, **flags)


def test_clips_without_embeddings_are_reported(ingested_dataset_copy, capsys, caplog):
    first_id, second_id, third_id = clip_ids = list_kept_ids(ingested_dataset_copy)
    update_rows(ingested_dataset_copy, SEGMENT_CACHE_FILE, [first_id], embedding=None)
    run_search(ingested_dataset_copy, like=second_id, json=True)
    assert [row["clip_id"] for row in json.loads(capsys.readouterr().out)] == [third_id]
    assert "skipped 1 clip without an embedding" in caplog.text
    with pytest.raises(Tiktok3kError, match=f"clip {first_id} has no embedding"):
        run_search(ingested_dataset_copy, like=first_id)
    update_rows(ingested_dataset_copy, SEGMENT_CACHE_FILE, clip_ids, embedding=None)
    with pytest.raises(Tiktok3kError, match=r"no kept clip has an embedding.*tiktok3k ingest"):
        run_search(ingested_dataset_copy, "ballet")


def test_page_searches_filters_by_tag_and_previews_content_thresholds(page, ingested_dataset_copy):
    update_rows(
        ingested_dataset_copy, CLIPS_FILE, list_kept_ids(ingested_dataset_copy)[1:2], genre="<b>waltz</b>"
    )
    clips, cards = read_clip_rows(ingested_dataset_copy, kept=True), page.locator(".card")
    with run_server(ingested_dataset_copy) as url:
        load_grid(page, url)
        expect(cards.locator(".tags")).to_contain_text([f"{x['genre']} · {x['setting']}" for x in clips])
        page.select_option("[name='tag.genre']", "<b>waltz</b>")
        expect(cards).to_contain_text(["bo_moves"])
        expect(cards).to_have_count(1)
        page.select_option("[name='tag.genre']", "")

        page.fill("[name=min_real_score]", "1")
        expect(page.locator("#effect")).to_have_text("0 newly kept, 3 newly rejected")
        page.click("#reset")

        page.locator("[name=search]").press_sequentially(SHIRT_QUERIES[2])
        expect(cards.first).to_contain_text("cy_steps")
        press_keys(page, "Enter", "ArrowRight", "2")  # Enter releases the focus
        expect(page.locator("#notice")).to_contain_text("is withdrawn")
        press_keys(page, "ArrowLeft", "ArrowLeft", "s")
        expect(page.locator("[name=like]")).to_have_value(clips[2]["clip_id"])
        expect(page.locator("[name=search]")).to_have_value("")
        expect(cards).to_have_count(2)
        expect(cards.first).to_contain_text("cy_steps")
        page.fill("[name=like]", "0123")
        expect(page.locator("#toasts")).to_contain_text("Clip 0123 is not in the catalog.")
