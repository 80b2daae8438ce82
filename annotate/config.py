"""The annotator's flags, and the part of them that identifies a dataset's annotations.

An annotator is a model that predicts maps: keypoints (`skeleton`), body-part ids (`seg`), `depth` and surface
normals (`normal`). An annotation set is one annotator's output, with a sample for each clip. The built-in
annotators are Meta's Sapiens models and `lite`, which needs no GPU.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from annotate.plugin import ANNOTATORS, AnnotatorPlugin
from tiktok3k.body.annotations import MAP_NAMES
from tiktok3k.errors import require
from tiktok3k.options import group_options, require_in_range, require_positive

MIN_HEIGHT, MAX_HEIGHT = 64, 1920
"""The range of `--max-height`."""
CPUS_PER_GPU = 8
"""For one GPU worker's decoding, postprocessing and video encoding."""


@dataclass(frozen=True, kw_only=True)
class AnnotationSpec:
    """Every setting that affects the stored maps."""

    name: str = "sapiens2"
    size: str = "0.4b"
    maps: tuple[str, ...] = MAP_NAMES
    max_height: int = 1024

    def __post_init__(self) -> None:
        object.__setattr__(self, "maps", tuple(self.maps))
        require_in_range(MIN_HEIGHT, MAX_HEIGHT, max_height=self.max_height)

    def __str__(self) -> str:
        return f"{self.name} {self.size} ({', '.join(self.maps)}; at most {self.max_height} high)"

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which is hashed into the unique key of every sample.

        A new field must be left out while it has its default, or every stored sample would count as missing.
        """
        return {"name": self.name, "size": self.size, "maps": list(self.maps), "max_height": self.max_height}

    def load_plugin(self) -> AnnotatorPlugin:
        """Import the plugin. Reading a dataset never needs it."""
        return ANNOTATORS.load_plugin(self.name)


@group_options("Annotator")
@dataclass(frozen=True, kw_only=True)
class AnnotatorOptions:
    """The flags of every command that runs an annotator."""

    annotator: str | None = None
    """sapiens2, sapiens, lite, or a plugin. By default the annotation set's annotator, or else sapiens2."""
    size: str | None = None
    """For sapiens2: 0.4b (default), 0.8b, 1b or 5b. For sapiens: 0.3b, 0.6b or 1b (default)."""
    maps: Annotated[tuple[str, ...] | None, Parameter(consume_multiple=True)] = None
    """Any of skeleton, seg, depth and normal. The skeleton is always included, and the last two imply seg."""
    max_height: int | None = None
    """The maximum height of the stored frames: 1024 by default, and at most 1920."""
    weights: Path | None = None
    """A directory of Sapiens models, each under its Hugging Face name, such as sapiens2-pose-0.4b."""
    device: Literal["cuda", "cpu"] = "cuda"
    """Where Sapiens runs."""
    batch_size: int | None = None
    """Frames per forward pass: 4 on a GPU by default."""
    precision: Literal["float8", "bfloat16", "float16", "float32"] = "bfloat16"
    """The first precision to try. Each network uses the next one until its output matches float32."""
    no_compile: Annotated[bool, Parameter(negative="--compile")] = False
    """Skip `torch.compile`, which takes a minute or two the first time."""

    def __post_init__(self) -> None:
        require_positive(batch_size=self.batch_size)

    def uses_gpu(self, spec: AnnotationSpec) -> bool:
        """Return whether the annotator of `spec` runs on a GPU with these options."""
        return self.device == "cuda" and spec.load_plugin().supports_gpu

    def resolve_spec(self, stored_spec: AnnotationSpec | None = None) -> AnnotationSpec:
        """Return the spec that these flags select. Flags that are not given default to `stored_spec`."""
        spec = stored_spec or AnnotationSpec()
        if not (self.annotator or self.size or self.maps) and self.max_height is None:
            return spec
        name = self.annotator or spec.name
        plugin = ANNOTATORS.load_plugin(name)
        supported_maps = plugin.maps or MAP_NAMES
        if name != spec.name:
            spec = AnnotationSpec(name=name, size=plugin.sizes[0], maps=supported_maps)
        size = self.size or spec.size
        require(
            size in plugin.sizes, f"--size of {name} must be one of {', '.join(plugin.sizes)}, got {size}"
        )
        maps = {map_name for value in self.maps or spec.maps for map_name in value.split(",")}
        unknown_maps = sorted(maps - set(supported_maps))
        require(not unknown_maps, f"--maps takes {', '.join(supported_maps)}, not {', '.join(unknown_maps)}")
        maps |= {"skeleton", "seg"} if maps & {"depth", "normal"} else {"skeleton"}
        return replace(
            spec,
            size=size,
            maps=tuple(map_name for map_name in MAP_NAMES if map_name in maps),
            max_height=spec.max_height if self.max_height is None else self.max_height,
        )
