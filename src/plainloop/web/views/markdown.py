"""An answer's Markdown as HTML. Untrusted text may have steered it, so it can load nothing."""

import functools
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from plainloop._util.text import printable

MAX_MARKDOWN = 100_000  # characters; a longer text is shown as it is


class _SafeMarkdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        try:
            parts = urlsplit(url)
        except ValueError:
            return False
        if parts.scheme in ("http", "https"):
            return bool(parts.hostname) and "@" not in parts.netloc
        return parts.scheme == "mailto"


def render_markdown(text: str) -> Markup:
    if len(text) > MAX_MARKDOWN:
        return Markup('<p class="text">{}</p>').format(printable(text))
    # The second time is for the direction marks that were written as entities.
    return Markup(printable(_parser().render(printable(text))))


@functools.cache
def _parser() -> MarkdownIt:
    parser = _SafeMarkdown("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"])
    parser.add_render_rule("link_open", _open_link)
    parser.add_render_rule("image", _describe_image)
    return parser


def _open_link(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """Open a link that says where it leads, whatever its words claim."""
    url = str(tokens[index].attrs["href"])
    parts = urlsplit(url)
    place = parts.hostname or parts.path
    is_plain = tokens[index + 1].content == url
    attributes = f'href="{escape(url)}" title="{escape(url)}"'
    if not is_plain:
        attributes += f' data-host="{escape(place)}"'
    return f'<a {attributes} target="_blank" rel="noopener noreferrer">'


def _describe_image(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return f"[{escape(tokens[index].content)}]"
