"""`tiktok3k models`."""

from pathlib import Path
from unittest.mock import Mock

from curation.measure.models import ModelPaths
from tiktok3k.models.onnx_models import SIGLIP_MODEL_ID, OnnxModel
from tiktok3k_app.api import run_command


def test_ingest_stage_fetches_the_text_encoder_and_its_tokenizer(monkeypatch, capsys):
    monkeypatch.setattr(ModelPaths, "fetch_files", list)
    monkeypatch.setattr(OnnxModel, "fetch_file", lambda model: Path(f"{model.name}.onnx"))
    monkeypatch.setattr("tiktok3k.vision.siglip.fetch_hub_model", fetch_files := Mock(return_value=Path()))
    monkeypatch.setattr("tiktok3k.vision.siglip.OnnxSession", Mock())
    monkeypatch.setattr("tokenizers.Tokenizer", Mock())
    run_command("models", "ingest")
    fetch_files.assert_called_once_with(SIGLIP_MODEL_ID, ["tokenizer.json"])
    assert "siglip-text.onnx" in capsys.readouterr().out
