"""An answer's Markdown as HTML. Untrusted text may have steered it, so it can load nothing."""

import functools
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from plainloop._util.text import printable

MAX_MARKDOWN = 100_000  # characters; a longer text is shown as it is

# CommonMark takes `**注意：**请` for plain text, since no space follows the punctuation. An
# invisible character inside each mark makes it bold. A mark before a comma masks a name: `张**，`.
_JOINER = "\u2060"
_BOLD = re.compile(r"(?<!\*)\*\*(?![\s*，。、；）])([^*\n]+)(?<!\s)\*\*(?!\*)")
_CJK = re.compile("[\u3000-\u30ff\u3400-\u9fff\uac00-\ud7af\uff00-\uffef]")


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
    html = _parser().render(_BOLD.sub(_padded, printable(text))).replace(_JOINER, "")
    # The second time is for the direction marks that were written as entities.
    return Markup(printable(html))


def _padded(bold: re.Match[str]) -> str:
    return f"**{_JOINER}{bold[1]}{_JOINER}**" if _CJK.search(bold[1]) else bold[0]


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
