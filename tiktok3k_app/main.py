"""The `tiktok3k` command. A subcommand's module is imported only when it is called.

A clip is a single-dancer segment of a video. To measure a video is to detect its cuts, people and poses, and
rules filter the clips by the result. A shard is a WebDataset tar file of annotated clips.
"""

import sys

from cyclopts import Group

from tiktok3k.cli import create_app, run_app

COMMANDS = {
    "ingest": ("curation.ingest:run_ingest", "Download and measure videos, and select clips."),
    "select": ("tiktok3k_app.commands.select:run_select", "Select clips again, with other rules."),
    "review": ("tiktok3k_app.review.command:run_review", "Keep, reject and trim clips in a browser."),
    "search": ("tiktok3k_app.commands.search:run_search", "Find clips by a description or a similar clip."),
    "features": ("tiktok3k_app.commands.features:run_features", "Compute embeddings or other clip features."),
    "annotate": ("annotate.command:run_annotate", "Annotate the clips and pack them into shards."),
    "train": ("training.train:run_train", "Fine-tune Stable Video Diffusion on the shards."),
    "animate": ("training.animate.command:run_animate", "Animate a photo from a video or a prompt."),
    "train-motion": ("training.motion.command:run_train_motion", "Train the text-to-motion model."),
    "evaluate": ("training.evaluation.command:run_evaluate", "Compare generated videos with real ones."),
    "match": ("training.match.command:run_match", "Score how well one dance follows another."),
    "status": ("tiktok3k_app.commands.status:run_status", "Show a dataset's progress and the next step."),
    "verify": ("tiktok3k_app.commands.verify:run_verify", "Check a dataset's checksums, shards and splits."),
    "report": ("tiktok3k_app.report.command:run_report", "Write an HTML report and a dataset card."),
    "export": (
        "tiktok3k_app.export.command:run_export",
        "Write clips, other trainers' formats, or a list of URLs.",
    ),
    "snapshot": ("tiktok3k_app.commands.snapshot:run_snapshot", "Freeze the clips and splits under a name."),
    "merge": ("tiktok3k_app.merge.command:run_merge", "Combine datasets without decoding any video."),
    "remove": ("tiktok3k_app.commands.remove:run_remove", "Remove a video or a creator permanently."),
    "reinstate": (
        "tiktok3k_app.commands.remove:run_reinstate",
        "Undo a consent refusal or an under-age mark.",
    ),
    "models": (
        "tiktok3k_app.commands.models:run_models",
        "Download models for nodes without internet access.",
    ),
    "demo": ("tiktok3k_app.commands.demo:run_demo", "Run the whole pipeline on synthetic dancers."),
}
"""The `package.module:function` and the summary of each subcommand."""
_COMMANDS_BY_HEADING = {
    "Curate": ("ingest", "select", "review", "search"),
    "Annotate": ("annotate", "features"),
    "Train and generate": ("train", "train-motion", "animate", "evaluate", "match"),
    "Manage a dataset": ("status", "verify", "report", "export", "snapshot", "merge", "remove", "reinstate"),
    "Set up": ("demo", "models"),
}


def main() -> None:
    """Run the command line in `sys.argv`, and exit."""
    app = create_app(
        "tiktok3k", "From video links to an annotated single-dancer dataset and an animation model."
    )
    app["--help"].group = app["--version"].group = Group("About", sort_key=-1)
    # Negative sort keys put the commands before the groups of flags.
    for sort_key, (heading, names) in enumerate(_COMMANDS_BY_HEADING.items(), -len(_COMMANDS_BY_HEADING) - 1):
        group = Group(heading, sort_key=sort_key)
        for index, name in enumerate(names):
            reference, summary = COMMANDS[name]
            # Without `help`, cyclopts imports the function and prints its whole docstring.
            help_text = None if name in sys.argv[1:2] else summary
            app.command(reference, name=name, help=help_text, group=group, sort_key=index)
    run_app(app)
