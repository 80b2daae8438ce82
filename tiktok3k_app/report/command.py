"""`tiktok3k report`: writes a dataset's statistics as HTML and Markdown.

A shard is a WebDataset tar file of annotated clips, and an annotation set is one model's shards.
"""

import glob
import os
import re
from pathlib import Path

from tiktok3k import __version__
from tiktok3k.dataset.layout import SPLITS, DatasetDirectory
from tiktok3k.storage.output_directory import OutputDirectory

_TEMPLATE_NAMES = {"report.html": "report.html", "README.md": "card.md"}
"""By output file name."""


def run_report(
    dataset: Path,
    /,
    *,
    out: Path = Path("report"),
    against: Path | None = None,
    annotations: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write report.html, a self-contained page, and README.md, a Hugging Face dataset card.

    Args:
        dataset: The dataset directory.
        out: The output directory. The card's shard paths are relative to it, so pass the dataset directory
            for a card that is uploaded with the dataset.
        against: A second dataset, whose clip durations are plotted for comparison.
        annotations: The annotation set to describe. By default the unnamed one, or if that is empty, the
            first named one.
        overwrite: Replace files that were edited, or that this command did not write.
    """
    from jinja2 import Environment, PackageLoader, select_autoescape

    from curation.catalog_builder import apply_pending_review_decisions
    from tiktok3k.shards.status import list_used_annotation_sets
    from tiktok3k_app.report.statistics import compute_statistics

    output = OutputDirectory(out, overwrite)
    output.require_replaceable(_TEMPLATE_NAMES)
    dataset_directory = DatasetDirectory.from_path(dataset)
    if annotations is None:
        annotation_set = list_used_annotation_sets(dataset_directory)[0]
    else:
        annotation_set = dataset_directory.select_annotation_set(annotations)
    apply_pending_review_decisions(dataset_directory)  # clips kept or rejected in `tiktok3k review`
    context = {
        "statistics": compute_statistics(
            annotation_set, DatasetDirectory.from_path(against) if against else None
        ),
        "shard_patterns": _find_shard_patterns(annotation_set, out),
        "generated_by": f"Written by tiktok3k {__version__}",
    }
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=select_autoescape(),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["escape_markdown"] = _escape_markdown
    for file_name, template_name in _TEMPLATE_NAMES.items():
        with output.write_entry(file_name) as temporary_path:
            temporary_path.write_text(environment.get_template(template_name).render(context), "utf-8")
    print(f"Wrote {out / 'report.html'} and {out / 'README.md'}")


def _find_shard_patterns(dataset: DatasetDirectory, output_directory: Path) -> dict[str, str]:
    """Return a glob pattern, relative to `output_directory`, for each split that has shards."""
    prefix = glob.escape(os.path.relpath(dataset.shards_directory, output_directory.resolve()))
    return {
        split: f"{prefix}/{split}-*.tar"
        for split in SPLITS
        if any(dataset.shards_directory.glob(f"{split}-*.tar"))
    }


def _escape_markdown(text: str) -> str:
    """Replace each character that Markdown or HTML could interpret with a character reference."""
    return re.sub(r"[^\w ,.]|_", lambda match: f"&#{ord(match[0])};", text)
