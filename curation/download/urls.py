"""URL detection, normalization and redaction."""

import re
from urllib.parse import urlsplit, urlunsplit

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_YTDLP_QUERY = re.compile(
    r"(?:(?P<search>ytsearch|bilisearch|nicosearch(?:date)?)(?P<count>[1-9]\d*|all)?|tiktokuser):\s*(?P<text>\S.*)"
)
"""yt-dlp's inputs that are not URLs: a search, or a TikTok profile by its `channel_id`."""
_SEARCH_SITES = {
    "ytsearch": "youtube.com",
    "bilisearch": "bilibili.com",
    "nicosearch": "nicovideo.jp",
    "nicosearchdate": "nicovideo.jp",
}
_HOST_WITHOUT_SCHEME = re.compile(r"(www\.[\w.-]+|([\w-]+\.)+(com|net|org|tv|be|io))/", re.IGNORECASE)
_TIKTOK_POST = re.compile(r"/(?:@([\w.-]*)/(video|photo)|v|embed(?:/v2)?|share/video)/(\d+)")
_USER_INFO = re.compile(r"(?<=://)[^/\s]+@")
_SECRET_PARAMETER = re.compile(
    r"([?&#;][\w.-]*(?:token|key|sig|secret|auth|cred|pass|pwd|session|policy|jwt|hmac|code)[\w.-]*=)[^&\s]+",
    re.IGNORECASE,
)


def is_url(text: str) -> bool:
    """Return whether `text` starts with a URL scheme or a host name such as `example.com/`, or is a query."""
    return bool(_SCHEME.match(text) or _HOST_WITHOUT_SCHEME.match(text)) or is_query(text)


def is_query(text: str) -> bool:
    """Return whether `text` is a yt-dlp query such as `ytsearch50:solo dance`, which counts as a URL."""
    return bool(_YTDLP_QUERY.fullmatch(text))


def get_search_count(url: str) -> int | None:
    """Return the N of `ytsearchN:TEXT` or of another search, or None if `url` states no number."""
    count = query["count"] if (query := _YTDLP_QUERY.fullmatch(url)) else None
    return int(count) if count and count != "all" else None


def normalize_url(url: str) -> str:
    """Return the canonical form of `url`. Raise `ValueError` unless it is a valid HTTP or HTTPS URL."""
    if query := _YTDLP_QUERY.fullmatch(url):
        return f"{url.partition(':')[0]}:{' '.join(query['text'].split())}"
    parts = urlsplit(url if _SCHEME.match(url) else f"https://{url}")
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"only http and https URLs are supported, got scheme {parts.scheme!r}")
    if not parts.hostname or parts.port == 0:
        raise ValueError("the URL has no valid host or port")
    if get_rate_limit_key(parts.geturl()) == "tiktok.com":  # its query parameters are only for tracking
        if post := _TIKTOK_POST.match(parts.path):
            return f"https://www.tiktok.com/@{post[1] or ''}/{post[2] or 'video'}/{post[3]}"
        # vm.tiktok.com, vt.tiktok.com and /t/ are short URLs that redirect to a post.
        host = parts.hostname if parts.hostname.startswith(("vm.", "vt.")) else "www.tiktok.com"
        if parts.path.startswith(("/@", "/t/")) or host != "www.tiktok.com":
            return f"https://{host}{parts.path.rstrip('/')}"
    return urlunsplit(parts._replace(fragment=""))


def get_rate_limit_key(url: str) -> str:
    """Return the last two host labels of `url`, or `host[:port]` for an IP address or an explicit port."""
    if query := _YTDLP_QUERY.fullmatch(url):
        return _SEARCH_SITES[query["search"]] if query["search"] else "tiktok.com"
    parts = urlsplit(url)
    host = parts.hostname or ""
    if parts.port or not host[-1:].isalpha():
        return f"{host}:{parts.port}" if parts.port else host
    return ".".join(host.split(".")[-2:])


def redact_secrets(text: str) -> str:
    """Remove passwords, tokens and signatures from the URLs in `text`."""
    if "/" not in text:
        return text
    return _SECRET_PARAMETER.sub(r"\1HIDDEN", _USER_INFO.sub("", text))
