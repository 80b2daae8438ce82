"""A loopback video site, and yt-dlp extractors for it."""

import copy
import re
from types import SimpleNamespace

import pytest
from yt_dlp import YoutubeDL
from yt_dlp.extractor.common import InfoExtractor, SearchInfoExtractor
from yt_dlp.extractor.generic import GenericIE
from yt_dlp.utils import ExtractorError

from tests.support import (
    serve_directory,
)


@pytest.fixture
def site(tmp_path):
    (directory := tmp_path / "site").mkdir()
    for index in range(6):
        (directory / f"{index}.mp4").write_bytes(b"video %d" % index)
    with serve_directory(directory) as server:
        server.directory = directory
        server.urls = [f"{server.url}/{index}.mp4" for index in range(6)]
        yield server


@pytest.fixture
def extractor(site, monkeypatch):
    """Register an extractor for `/post/ID`. It returns `posts[ID]`, or raises it if that is a string."""

    class LoopbackIE(InfoExtractor):
        _VALID_URL = rf"{re.escape(site.url)}/post/(?P<id>\w+)"

        def _real_extract(self, url):
            state.requested_ids.append(post_id := self._match_id(url))
            if isinstance(post := state.posts[post_id], str):
                raise ExtractorError(post, expected=True)
            return {"id": post_id, "title": post_id, **copy.deepcopy(post)}

    class LoopbackSearchIE(SearchInfoExtractor):
        _SEARCH_KEY = "ytsearch"

        def _search_results(self, query):
            state.requested_ids.append(query)
            for post_id in state.posts:
                yield self.url_result(f"{site.url}/post/{post_id}", **state.listed_fields.get(post_id, {}))

    def add_extractors(client):
        client.add_info_extractor(LoopbackSearchIE())
        client.add_info_extractor(LoopbackIE())
        client.add_info_extractor(GenericIE())

    def set_posts(*posts):
        state.posts = {str(index): post for index, post in enumerate(posts)}
        return [f"{site.url}/post/{post_id}" for post_id in state.posts]

    state = SimpleNamespace(requested_ids=[], listed_fields={}, set_posts=set_posts, type=LoopbackIE)
    monkeypatch.setattr(YoutubeDL, "add_default_info_extractors", add_extractors)
    return state
