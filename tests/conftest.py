import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import (
    FPS,
    SIZE,
    SYNTHETIC_FLAGS,
    SYNTHETIC_RULES,
    render_dance_frames,
    run_cli,
    write_video,
)
from tiktok3k.storage.lease import acquire_lease
from tiktok3k.synthetic.scene import SyntheticDancer, SyntheticScene

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Ray lowers the priority of its workers, so the other pytest worker would starve them.
os.environ.setdefault("RAY_worker_niceness", "0")

MANIFEST = """url,split,creator,caption,studio
first.mp4,train,ann_dances,=1+1 <img src=x onerror=alert(1)>,north
second.mp4,train,bo_moves,a slow sway,
third.mp4,val,cy_steps,,
duo.mp4,,,,
broken.mp4,,,,
"""


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no pytest worker is left with one at the end."""
    longest_files = ("test_slurm.py", "test_svd_blocks.py", "test_train.py", "test_two_nodes.py")
    items.sort(key=lambda item: item.path.name not in longest_files)


@pytest.fixture(scope="session")
def build_shared_directory(tmp_path_factory):
    """Return a function that builds a directory once for all pytest workers.

    With TIKTOK3K_TEST_CACHE set to a directory, later runs reuse it too.
    """
    root = tmp_path_factory.getbasetemp()
    root = Path(
        os.environ.get("TIKTOK3K_TEST_CACHE", root.parent if "PYTEST_XDIST_WORKER" in os.environ else root)
    )

    def build_directory(name, build):
        with acquire_lease(root / f"{name}.lease"):
            if not (marker := root / f"{name}.complete").exists():
                (root / name).mkdir(exist_ok=True)
                build(root / name)
                marker.touch()
        return root / name

    return build_directory


@pytest.fixture(scope="session")
def manifest(build_shared_directory):
    from curation.measure.models import ModelPaths

    def write_videos(directory):
        ModelPaths.fetch_files()
        for name, seed, duration_s in (("first", 1, 5), ("second", 2, 4.5), ("third", 3, 4)):
            write_video(directory / f"{name}.mp4", render_dance_frames(seed)[: round(duration_s * FPS)])
        duo = SyntheticScene(5, [SyntheticDancer(5, 0.26, 0.45), SyntheticDancer(6, 0.74, 0.45)], SIZE)
        write_video(directory / "duo.mp4", duo.iter_frames(2, FPS))
        (directory / "broken.mp4").write_text("<html>Link expired</html>")
        (directory / "manifest.csv").write_text(MANIFEST)

    return build_shared_directory("shared-videos", write_videos) / "manifest.csv"


@pytest.fixture(scope="session")
def ingested_dataset(manifest, build_shared_directory):
    """Shared: copy it before changing it."""

    def ingest_videos(directory):
        run_cli("ingest", manifest, "--dataset", directory / "dataset", *SYNTHETIC_FLAGS)

    return build_shared_directory("shared-ingested", ingest_videos) / "dataset"


@pytest.fixture(scope="session")
def annotated_dataset(ingested_dataset, build_shared_directory):
    """Shared: copy it before changing it."""

    def annotate_copy(directory):
        copy = shutil.copytree(ingested_dataset, directory / "dataset", dirs_exist_ok=True)
        run_cli("annotate", copy, "--annotator", "lite")

    return build_shared_directory("shared-annotated", annotate_copy) / "dataset"


@pytest.fixture
def ingested_dataset_copy(ingested_dataset, tmp_path):
    return shutil.copytree(ingested_dataset, tmp_path / "dataset")


@pytest.fixture
def dataset(annotated_dataset, tmp_path):
    return shutil.copytree(annotated_dataset, tmp_path / "dataset")


@dataclass(frozen=True)
class Workspace:
    """An annotated dataset, and the directory of its manifest and videos. Both may be changed."""

    dataset: Path
    videos: Path

    def ingest_rows(self, *lines, **options):
        """Replace the manifest with `lines`, and ingest it in this process."""
        (self.videos / "manifest.csv").write_text("\n".join(lines))
        from curation.ingest import run_ingest  # a bare GPU image cannot import it

        run_ingest(str(self.videos / "manifest.csv"), dataset=self.dataset, **options)


@pytest.fixture
def workspace(manifest, dataset, tmp_path):
    from curation.select.rules import SelectionRules

    videos = shutil.copytree(manifest.parent, tmp_path / "videos")
    for name in ("inputs", "catalog"):  # they name the shared manifest
        shutil.rmtree(dataset / name)
    (workspace := Workspace(dataset, videos)).ingest_rows(MANIFEST, rules=SelectionRules(**SYNTHETIC_RULES))
    return workspace


@pytest.fixture(scope="session")
def subject_locator():
    from tiktok3k.vision.subject_locator import SubjectLocator

    return SubjectLocator()


@pytest.fixture(scope="session")
def namespaces():
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode
    ):
        pytest.skip("needs the right to make network namespaces")


@pytest.fixture(scope="session")
def sapiens1_weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sapiens1")
    shutil.unpack_archive(Path(__file__).parent / "fixtures/sapiens1-torchscript.tar.xz", directory)
    return directory
