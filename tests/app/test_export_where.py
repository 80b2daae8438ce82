"""`--where` expressions."""

import json

import pyarrow as pa
import pytest

from tiktok3k.dataset.where import compute_where_mask
from tiktok3k.errors import Tiktok3kError

PROVENANCE = [
    {"creator": "ada", "shoot year": "2024", "Quality": "low"},
    {"creator": "bo"},
    {"creator": "ada"},
    {},
]
TABLE = pa.table(
    {
        "quality": [0.2, 0.9, 0.7, None],
        "reasons": [["blurry"], [], [], []],
        "provenance": list(map(json.dumps, PROVENANCE)),
    }
)


@pytest.mark.parametrize(
    ("expression", "expected_indices"),
    [
        ("quality > 0.5 AND creator = 'ada'", [2]),
        ("creator != 'ada'", [1]),
        ("creator IS DISTINCT FROM 'ada'", [1, 3]),
        ("license IS NULL AND 'blurry' IN reasons", [0]),
        ('"shoot year"::INT > 2020', [0]),
        ("provenance->>'Quality' = 'low'", [0]),
        ("quality > (SELECT median(quality) FROM clips)", [1]),
        ("row_number() OVER (PARTITION BY creator ORDER BY quality DESC) = 1", [1, 2, 3]),
    ],
)
def test_mask_is_in_row_order(expression, expected_indices):
    assert compute_where_mask(TABLE, expression).nonzero()[0].tolist() == expected_indices


def test_empty_table_gives_an_empty_mask():
    assert compute_where_mask(TABLE.slice(0, 0), "creator = 'ada'").tolist() == []


@pytest.mark.parametrize(
    ("expression", "expected_message"),
    [
        (" ", "--where is empty"),
        ("quality", "must be a BOOLEAN expression, got DOUBLE"),
        (
            "creator = ada",
            "single quotes. The columns are: quality, reasons, provenance, creator, .*shoot year",
        ),
        ("true; SELECT 1", "is invalid"),
    ],
)
def test_invalid_expression_is_named(expression, expected_message):
    with pytest.raises(Tiktok3kError, match=expected_message):
        compute_where_mask(TABLE, expression)


def test_expression_cannot_read_files(tmp_path):
    (path := tmp_path / "names.csv").write_text("name\nada\n")
    with pytest.raises(Tiktok3kError, match="disabled by configuration"):
        compute_where_mask(TABLE, f"creator IN (SELECT name FROM '{path}')")
