"""`tiktok3k report`."""

from curation.select.rules import SelectionRules
from tiktok3k_app.report.command import run_report

MARKUP = "=1+1 <img src=x onerror=alert(1)>"


def test_report_escapes_markup_and_lists_short_cells(workspace, annotated_dataset, tmp_path):
    workspace.ingest_rows(
        "url,genre,setting",
        *(f"first.mp4,{MARKUP},stage", "second.mp4,tap,stage", "third.mp4,tap,indoor", "duo.mp4,,"),
        rules=SelectionRules(target=4, balance=("genre", "setting")),
    )
    run_report(workspace.dataset, out=tmp_path / "report", against=annotated_dataset)
    page, card = ((tmp_path / "report" / name).read_text() for name in ("report.html", "README.md"))
    assert "Clips missing: =1+1 &lt;img src=x onerror=alert(1)&gt; / indoor (1)</p>" in page
    assert "<tr><th>tap</th><td>1</td><td>1</td></tr>" in page
    assert page.count('class="short"') == 1
    assert "<img" not in page + card
    assert "a second person in view" in card
    assert "keypoints in mask" in page


def test_report_states_that_percentiles_of_a_large_dataset_are_sampled(
    annotated_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr("tiktok3k_app.report.statistics._MAX_QUALITY_CLIP_COUNT", 1)
    run_report(annotated_dataset, out=tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "The percentiles are of 1 random clip." in card
    [row] = [line for line in card.splitlines() if "keypoints in mask" in line]
    assert len(set(row.strip("|").split("|")[1:])) == 1
