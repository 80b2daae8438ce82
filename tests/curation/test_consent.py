import pytest
from hypothesis import given
from hypothesis import strategies as st

from curation.manifest.consent import read_consent
from curation.manifest.parser import read_manifest_rows

VALUES_BY_ANSWER = {
    "yes": ["yes", "Y", "TRUE", "1", "1.0", "granted", "Consent given", "signed 2026-03-01", "ja", "✔️"],
    "no": [
        *("no", "No.", "n", "FALSE", "0", "withdrawn", "not given", "consent withdrawn", "did not consent"),
        *("do not use", "don't use", "opted-out", "revoked on 1/2/2026", "❌"),
    ],
    "ambiguous": [
        *("maybe", "pending", "n/a", "-", "?", "yes?", "not sure", "not yet", "no problem", "notarised"),
        *("yes, except the face", "asked", "text", "2", "-1", "yes/no", "form-12.pdf"),
    ],
}


def read_answer(tmp_path, header, values):
    (tmp_path / "manifest.csv").write_text(f"url,{header}\na.mp4,{values}\n")
    consent = read_consent(read_manifest_rows(str(tmp_path / "manifest.csv"))[0].columns)
    return consent and consent.answer


@pytest.mark.parametrize(
    ("value", "expected"),
    [(value, answer) for answer, values in VALUES_BY_ANSWER.items() for value in values],
)
def test_read_consent_classifies_values(value, expected):
    assert read_consent({"consent": value}).answer == expected


@pytest.mark.parametrize(
    "column",
    [
        "Consent",
        "Consent given",
        "Consent (y/n)",
        "consented?",
        "has_consent",
        "Permission",
        "Opt-in",
        "Consent yes/no",
    ],
)
def test_consent_column_is_recognized(tmp_path, column):
    assert [read_answer(tmp_path, column, value) for value in ("n", "yes", "")] == ["no", "yes", None]


@pytest.mark.parametrize("column", ["Opt out", "withdrawn", "Consent withdrawn", "do_not_use", "No consent"])
def test_opt_out_column_has_the_opposite_meaning(tmp_path, column):
    assert [read_answer(tmp_path, column, value) for value in ("yes", "no")] == ["no", "yes"]


@pytest.mark.parametrize(
    ("header", "values", "expected"),
    [
        ("consent,consent date,consent notes", "yes,2026-01-02,by phone", "yes"),
        ("consent,consent form", "yes,form-12.pdf", "yes"),
        ("consent,consent to publish", "yes,no", "ambiguous"),
        ("consent,withdrawn", "yes,yes", "no"),
        ("consent,withdrawal date", "yes,2026-01-02", "ambiguous"),
        ("content,caption", "no,no", None),
    ],
)
def test_read_consent_combines_columns(tmp_path, header, values, expected):
    assert read_answer(tmp_path, header, values) == expected


@given(
    st.sampled_from(VALUES_BY_ANSWER["yes"]),
    st.sampled_from(["not", "no", "never", "but", "except", "withdrawn"]),
)
def test_read_consent_never_accepts_a_negated_yes(value, negation):
    assert "yes" not in {
        read_consent({"consent": text}).answer for text in (f"{value} {negation}", f"{negation} {value}")
    }
