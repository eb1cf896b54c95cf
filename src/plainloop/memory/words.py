"""Splitting text into search terms, and telling its topic from its grammar.

A term is a stem; or, in a script without spaces between words, a character or a pair of them.
"""

import functools
import operator
import re
import unicodedata

import snowballstemmer

from plainloop._util.text import plain
from plainloop.memory.grammar import HANGUL, KANA, japanese_topics, korean_topics

# Chinese, Japanese, Korean and Thai, where spaces do not set words apart.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
_ACCENTS = re.compile("(?<=[a-z])[\u0300-\u036f]+")
_RUNS = re.compile(f"([{_UNSPACED}]+)|((?:[^\\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])+)")

# Sharing these does not make a fact relevant. Most facts begin with "the user" or "用户".
_FILLER_WORDS = frozenset(
    """
    a about after again all also am an and any anything are as at be because been before being but
    by can could d did didn do does doesn doing don for from get give had has have he hello her here
    hers hi him his how i if in into is isn it its just know let like likes ll m many me more most
    much my need no not now of ok on one or our out please re s she should so some something t tell
    than thank thanks that the their them then there these they this those to today too up us user
    users ve very want wants was we were what when where which who whom whose why will with would
    yes you your
    """.split()  # noqa: SIM905
)
_FILLER_CHARACTERS = re.compile(
    "用户|什么|怎么样?|如何|为何|多少|哪[里儿些个裡兒個]?|可以|能否|知道|告诉|请问|谢谢|你好|今天|现在|喜欢"
    "|一[个下些只点個隻點]|没有|[我你您他她它们的了是在有和与吗呢吧啊呀这那请帮给把被对也都就很不叫谁几想要]"
    # The same in traditional characters.
    "|用戶|使用者|什麼|怎麼樣?|為何|告訴|請問|謝謝|現在|喜歡|沒有|[們與嗎這請幫給對誰幾]"
)

_KANA_OR_HANGUL = re.compile("[\u3040-\u30ff\uac00-\ud7af]")
_CHINESE_CHARACTER = re.compile("[\u3400-\u9fff]")
# Filler in most requests, but all that there is to go by in "What do I like?"
_LAST_RESORT = frozenset(["like", "喜欢", "喜歡", "叫", "好き", "좋아"])


def terms(text: str) -> set[str]:
    """Split a text into the terms that it is searched by."""
    found: set[str] = set()
    for run, word in _runs(text):
        if run:
            found.update(run, _pairs(run))
        else:
            found.add(_stem(word))
    return found


class Topic:
    """What a query is about: its terms, without filler and grammar."""

    def __init__(self, query: str) -> None:
        self._terms = _topic_terms(query) or terms(query) & _LAST_RESORT
        self._characters = {character for term in self._terms for character in term}

    def is_shared_by(self, text: str) -> bool:
        found = terms(text)
        if _KANA_OR_HANGUL.search("".join(found)):
            # Letters of these scripts also spell grammar, so only the text's own topic counts.
            found = {t for t in found if t in _LAST_RESORT or not _KANA_OR_HANGUL.search(t)}
            found |= _topic_terms(text)
        elif not self._characters.isdisjoint(_short_nouns(text)):
            return True
        return not self._terms.isdisjoint(found)


def filler_among(query_terms: set[str], query: str) -> set[str]:
    """Pick out the terms of a query that say little about its topic."""
    filler = {t for t in query_terms if t in _FILLER_STEMS or _FILLER_CHARACTERS.fullmatch(t)}
    if maybe_grammar := set(filter(_KANA_OR_HANGUL.search, query_terms)):
        filler |= maybe_grammar - terms(" ".join(_topic_terms(query)))
    return filler


def _topic_terms(text: str) -> set[str]:
    """Find the terms that say what a text is about. One character counts only if it is alone."""
    found: set[str] = set()
    for run, word in _runs(text):
        if word and word not in _FILLER_WORDS:
            found.add(_stem(word))
        elif KANA.search(run):
            found.update(japanese_topics(run))
        elif HANGUL.search(run):
            found.update(korean_topics(run))
        else:
            for part in filter(None, _FILLER_CHARACTERS.split(run)):
                found.update(_pairs(part) or part)
    return found


def _short_nouns(text: str) -> set[str]:
    """Find Chinese words of one character, which a query may run into its next word.

    Such a word stands alone at the end of a clause. Elsewhere a lone character is mostly a verb.
    """
    endings = (_FILLER_CHARACTERS.split(run)[-1] for run, _ in _runs(text))
    return {ending for ending in endings if _CHINESE_CHARACTER.fullmatch(ending)}


def _runs(text: str) -> list[tuple[str, str]]:
    if not text.isascii():
        text = _ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold()))
    return _RUNS.findall(plain(text))


def _pairs(run: str) -> list[str]:
    return list(map(operator.add, run, run[1:]))


@functools.lru_cache(50_000)
def _stem(word: str) -> str:
    if not word.isalpha() or len(word) > 30:
        return word
    return str(snowballstemmer.stemmer("english").stemWord(word))  # threads cannot share one


_FILLER_STEMS = frozenset(map(_stem, _FILLER_WORDS))
