import json
import os
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curation.ingest import run_ingest
from curation.limits import MAX_ROW_COUNT
from curation.manifest.parser import read_manifest_rows
from curation.manifest.values import parse_seconds
from tests.support import read_source_rows
from tiktok3k.errors import Tiktok3kError

URLS = ["https://example.org/a.mp4", "https://example.org/b.mp4"]
TABLE = [["url", "start", "creator"], [URLS[0], "12.5", "Zoë Müller"], [URLS[1], "", "René"]]
EXPECTED_ROWS = [(URLS[0], 12.5, {"creator": "Zoë Müller"}), (URLS[1], None, {"creator": "René"})]


def format_csv(delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in TABLE)


def parse_manifest(tmp_path, content, name="manifest.csv"):
    path = tmp_path / name
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.input, row.start_s, row.columns) for row in read_manifest_rows(str(path))]


@pytest.mark.parametrize(
    "content",
    [
        *(format_csv().encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(format_csv(delimiter) for delimiter in (";", "\t", "|", ", ")),
        *(format_csv(end=end) for end in ("\r\n", "\r", "\n\n", ",,\n")),
        format_csv(";").replace("12.5", "12,5"),
        format_csv().replace("12.5", "0:12.5"),
        format_csv().replace("url,start,creator", " Link ,START,Creator"),
        "My dances, 2026\n\n" + format_csv(),
        *(format_csv() + total for total in ("Total,12.5,\n", "TOTAL: 2,,\n", ",Grand total,2\n")),
        "sep=;\n" + format_csv(";"),
        f"```csv\n{format_csv()}```\n",
        format_csv().replace(" ", "\N{NO-BREAK SPACE}"),
    ],
)
def test_parser_accepts_csv_dialects_and_encodings(tmp_path, content):
    assert parse_manifest(tmp_path, content) == EXPECTED_ROWS


@pytest.mark.parametrize("name", ["Beë Vôtä-Miçbätä", "舞蹈の先生", "Даша"])
def test_encoding_detection_prefers_utf_8(tmp_path, name):
    assert parse_manifest(tmp_path, format_csv().replace("Zoë Müller", name))[0][2] == {"creator": name}


def test_parser_reads_json_lines_parquet_xlsx_and_url_lists(tmp_path):
    records = [
        {"URL": URLS[0], "start": 12.5, "creator": "Zoë Müller"},
        {"URL": URLS[1], "creator": "René"},
    ]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "m.parquet")
    workbook = openpyxl.Workbook()
    for row in [["Dances"], [], *TABLE]:
        workbook.active.append(row)
    workbook.save(tmp_path / "m.xlsx")
    assert parse_manifest(tmp_path, "\n".join(map(json.dumps, records)), "m.jsonl") == EXPECTED_ROWS
    assert (
        parse_manifest(tmp_path, None, "m.parquet")
        == parse_manifest(tmp_path, None, "m.xlsx")
        == EXPECTED_ROWS
    )
    assert [row[0] for row in parse_manifest(tmp_path, "\n".join(["# mine", *URLS]), "urls.txt")] == URLS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv().replace("12.5", "soon"), "row 2: start 'soon' is not a time"),
        (format_csv().replace("12.5", '"1,250"'), "row 2: .* could be 1.250 or 1250"),
        (format_csv().replace("12.5", "12,5"), "row 2: it has 4 cells"),
        (format_csv().replace("René", '"René'), "row 3 opens a quote"),
        (f"url,consnet\n{URLS[0]},no\n", "if it means `consent`"),
        (f"url,start,end\n{URLS[0]},5,3\n", "row 2: end .3 s. must be greater than start"),
        (format_csv().replace("René", "René\0"), "row 3 contains a NUL character"),
        ("name,genre\na,b\n", "no `url` column"),
        ("url\n", "contains no videos"),
    ],
)
def test_parser_error_names_the_cause(tmp_path, content, message):
    with pytest.raises(Tiktok3kError, match=message):
        parse_manifest(tmp_path, content)


@pytest.mark.parametrize(
    "template",
    ["[{0},\n{1}]", "```jsonl\n{0}\n{1}\n```\n", "# export\n{0}\n{1}\n", "// export\n{0}\n\n{1}\n"],
)
def test_json_lines_reader_accepts_arrays_code_fences_and_comments(tmp_path, template):
    records = [json.dumps(dict(zip(TABLE[0], row, strict=True))) for row in TABLE[1:]]
    assert parse_manifest(tmp_path, template.format(*records), "m.jsonl") == EXPECTED_ROWS


def test_row_limit_rejects_one_extra_row(tmp_path):
    with pytest.raises(Tiktok3kError, match="over the limit"):
        parse_manifest(tmp_path, "url\n" + "a.mp4\n" * (MAX_ROW_COUNT + 1))


def test_row_limit_rejects_a_large_csv_in_constant_memory(tmp_path):
    (tmp_path / "manifest.csv").write_text("url,caption\n" + 'a.mp4,"a, b"\n' * 10 * MAX_ROW_COUNT)
    tracemalloc.start()
    with pytest.raises(Tiktok3kError, match="over the limit"):
        parse_manifest(tmp_path, None)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10**6


def test_row_limit_ignores_line_breaks_in_cells(tmp_path, monkeypatch):
    monkeypatch.setattr("curation.manifest.readers.MAX_ROW_COUNT", 2)
    caption = "\n".join("a" * 200)
    assert parse_manifest(tmp_path, f'url;caption\n{URLS[0]};"{caption}"\n') == [
        (URLS[0], None, {"caption": caption})
    ]


def test_workbook_reader_resolves_hyperlinks_and_skips_totals_and_empty_cells(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["notes"])
    sheet = workbook.create_sheet()
    for row in [*TABLE, ["Total", 12.5]]:
        sheet.append(row)
    sheet["A2"].value, sheet["A2"].hyperlink = "first dance", URLS[0]
    sheet["XFD1048576"].number_format = "0.00"
    workbook.save(tmp_path / "m.xlsx")
    assert parse_manifest(tmp_path, None, "m.xlsx") == EXPECTED_ROWS


def test_invalid_unicode_fails_only_the_row_whose_path_has_it(tmp_path):
    (directory := tmp_path / "videos").mkdir()
    for name in (b"caf\xe9.mp4", b"plain.mp4"):
        (directory / os.fsdecode(name)).write_bytes(name)
    (tmp_path / "m.jsonl").write_text('{"url": "videos/plain.mp4", "caption": "cut \\ud83d"}')
    for source in (directory, tmp_path / "m.jsonl"):
        run_ingest(str(source), dataset=tmp_path / "dataset", download_only=True)
    invalid, _, captioned = read_source_rows(tmp_path / "dataset")
    assert (invalid["status"], "not valid UTF-8" in invalid["reason"]) == ("failed", True)
    assert (captioned["status"], captioned["caption"]) == ("pending", "cut \\ud83d")


def test_paths_are_relative_to_the_manifest(tmp_path):
    (tmp_path / "clips").mkdir()
    (video := tmp_path / "clips/a.mp4").touch()
    (tmp_path / "m.csv").write_text("path\nclips\\a.mp4\n")
    assert [row.path for row in read_manifest_rows(str(tmp_path / "m.csv"))] == [video]


@given(st.integers(0, 3), st.integers(0, 59), st.integers(0, 599))
def test_parse_seconds_accepts_timestamps(hours, minutes, tenths):
    timestamp = f"{hours}:{minutes:02d}:{tenths / 10:04.1f}"
    assert (
        parse_seconds(timestamp)
        == parse_seconds(timestamp.replace(".", ","))
        == pytest.approx(3600 * hours + 60 * minutes + tenths / 10)
    )
