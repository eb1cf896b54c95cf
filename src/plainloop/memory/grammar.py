"""Finding the content words of Japanese and Korean by rule, with no dictionary.

Both attach grammar to their words, so any two polite sentences share a run of characters.
"""

import re
from collections.abc import Iterator

KANA = re.compile("[\u3040-\u30ff]")
HANGUL = re.compile("[\uac00-\ud7af]")

_MAX_SUFFIX = 6  # syllables
_MAX_WORD = 40  # characters; more is not one word


def _listed(words: str) -> frozenset[str]:
    return frozenset(words.split())


def _any_of(words: str) -> str:
    return "|".join(sorted(words.split(), key=len, reverse=True))


_JAPANESE_SCRIPTS = re.compile("([ぁ-ゖ]+)|([ァ-ヺー]+)|([^\u3040-\u30ff]+)")
_JAPANESE_FILLER = _listed(
    """
    ユーザー ユーザ 私 僕 俺 自分 彼 彼女 何 誰 今 今日 方 方法 事 時 人 物 中 為 的 様 一 一番 場合
    教 下 思 知 言 見 行 来 出 出来 入 分 願 好 欲 良 持 作 使 書 聞 致 頂 必要 本当
    """
)
_JAPANESE_GRAMMAR = re.compile(
    _any_of(
        """
        を です でした でしょう ます ました ません ましょう ください ている ていた ていない てい
        でいる でいます でいました して した します しました しません する すれば され しない
        います いました いません いる あります ありました ありません ある あった ない なかった
        なります なりました なる なった できます できません できる たい だった だろう かった
        から まで より など だけ しか けど けれど ので のに でも では には とは について ついて
        という として ため こと もの よう ところ とき ほう これ それ あれ どれ この その あの どの
        ここ そこ どこ こちら どちら こんな そんな どんな どうやって どうして どう なぜ なに なん
        いつも いつ だれ いくら いくつ わたし あなた とても もっと ちょっと すこし よく まだ もう
        また そして しかし はい いいえ いい よい ほしい おすすめ ありがとう ござい こんにちは
        こんばんは おはよう すみません おねがい よろしく くれ もらえ いただけ たら れば ですか
        ますか ませんか ですね ですが ますが でしょうか ましたか わかり おしえて
        """
    )
)
_PARTICLE = "[はがにのでともへや]"
_LEADING_PARTICLE = re.compile(f"^{_PARTICLE}")
_ENDING_AND_PARTICLE = re.compile(f"^.*?({_PARTICLE}|$)")
_TRAILING_PARTICLE = re.compile(f"(?<=..){_PARTICLE}$")
_ONLY_GRAMMAR = re.compile("[はがにのでともへやかねよなだたてっいうんしるば]*")
_NOUNS_LIKE_GRAMMAR = _listed("かに いか なし なっとう もやし もも うに")

_KOREAN_FILLER = _listed(
    """
    사용자 유저 나 저 내 제 너 당신 우리 저희 그 이 그녀 이것 그것 저것 이거 그거 여기 거기 것 거 게
    수 때 등 중 좀 더 잘 안 못 또 한 할 하 해 했 있 없 되 돼 됩 된 될 않 같 싶 주 줘 알 알려 말
    무엇 뭐 뭘 무슨 어떤 어떻 어떻게 어때 어디 언제 누구 누가 왜 얼마 얼마나 몇 오늘 지금 정말 아주
    너무 많이 매우 그리고 하지만 그런데 대해 대해서 대한 위해 위한 안녕 감사 네 예 아니 좋아 좋 부탁
    합니다 합니까 해요 했어요 하고 하는 하나요 한다 입니다 됩니다 해줘 해주세요 주세요 알려줘
    """
)
_KOREAN_SUFFIXES = _listed(
    """
    은 는 이 가 을 를 에 의 에서 에게 한테 께 께서 으로 부터 까지 보다 처럼 이랑 들 입니다 입니까
    습니다 습니까 합니다 합니까 했습니다 됩니다 었습니다 았습니다 겠습니다 니다 니까
    이에요 예요 에요 주세요
    어요 아요 해요 했어요 었어요 았어요 나요 하나요 인가요 가요 까요 을까요 할까요 세요 하세요
    해주세요 해줘 줘 하다 한다 했다 이다 는다 하고 하는 하면 해서 하기 해야 으면 지만 는데 는지
    """
)
# Many nouns end in these too, so they come off only where two syllables are left.
_KOREAN_WEAK_SUFFIXES = _listed("과 와 도 로 만 랑 고 요 다 해 한 할 야")
_KOREAN_NOUNS_LIKE_GRAMMAR = _listed(
    "나이 아이 오이 종이 차이 회의 강의 문의 휴가 요가 국가 작가 평가 가을 마을 아들"
)
_KOREAN_AUXILIARY = re.compile("[있없했않싶됐]")  # only forms of "be", "do" and "want" start so


def japanese_topics(run: str) -> Iterator[str]:
    """Yield the terms of the content words in a run of Japanese."""
    previous = ""
    for hiragana, katakana, kanji in _JAPANESE_SCRIPTS.findall(run):
        if hiragana:
            yield from _hiragana_words(hiragana, previous)
        elif (katakana or kanji) not in _JAPANESE_FILLER:
            # Loanwords share too many pairs, as コード and カード do.
            yield from _slices(katakana, 3) if katakana else _slices(kanji, 2)
        previous = "kanji" if kanji else "katakana"


def _hiragana_words(text: str, previous: str) -> Iterator[str]:
    """Yield what is left of hiragana without its grammar. `previous` is the script before it."""
    for place, piece in enumerate(_JAPANESE_GRAMMAR.split(text)):
        if place == 0 and previous == "kanji":
            piece = _ENDING_AND_PARTICLE.sub("", piece)
        elif place > 0 or previous:
            piece = _LEADING_PARTICLE.sub("", piece)
        word = _TRAILING_PARTICLE.sub("", piece)
        if word in _NOUNS_LIKE_GRAMMAR or (len(word) > 1 and not _ONLY_GRAMMAR.fullmatch(word)):
            yield word


def korean_topics(word: str) -> list[str]:
    """List the terms of a Korean word without its particles and endings, or none for filler."""
    while word not in _KOREAN_FILLER and word not in _KOREAN_SUFFIXES:
        if _KOREAN_AUXILIARY.match(word):
            break
        stem = _without_suffix(word)
        if stem == word:
            return _slices(word, 2)
        word = stem
    return []


def _without_suffix(word: str) -> str:
    if word in _KOREAN_NOUNS_LIKE_GRAMMAR or len(word) > _MAX_WORD:
        return word
    for length in range(min(_MAX_SUFFIX, len(word) - 1), 0, -1):
        stem, suffix = word[:-length], word[-length:]
        if suffix in _KOREAN_SUFFIXES or (suffix in _KOREAN_WEAK_SUFFIXES and len(stem) > 1):
            return stem
    return word


def _slices(word: str, length: int) -> list[str]:
    """List a word's overlapping parts of this length, or the word itself if it is shorter."""
    return [word[start : start + length] for start in range(len(word) - length + 1)] or [word]
