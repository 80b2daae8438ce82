"""Builds linear FFmpeg filter graphs."""

import av

Filters = list[tuple[str, str]]
"""The name and the arguments of each filter, in order."""


def build_filter_graph(template: av.VideoFrame, filters: Filters) -> av.filter.Graph:
    """Chain `filters` for frames with the format of `template`."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        f"video_size={template.width}x{template.height}:pix_fmt={template.format.name}"
        f":time_base={template.time_base or 1}:colorspace={template.colorspace}"
        f":range={template.color_range}",
    )
    chain = [graph.add(name, arguments or None) for name, arguments in filters]
    graph.link_nodes(source, *chain, graph.add("buffersink")).configure()
    return graph
