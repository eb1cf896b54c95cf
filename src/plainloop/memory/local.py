"""`embed="local"`: a multilingual embedder and a reranker, run in this process by ONNX Runtime."""

import functools
import os
import threading
from pathlib import Path
from typing import Any

from plainloop.errors import missing_extra

EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
ENGLISH_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"  # tool search adds this one
RERANK_TOKENS = 750  # the time that reranking takes is in proportion to these
START, END, UNKNOWN = 0, 2, 3

_loading = threading.Lock()


def embed_locally(texts: list[str]) -> list[Any]:
    model = _model(EMBEDDER)
    return [model.run([START, *model.tokens(text)[:254], END]) for text in texts]


def embed_english(texts: list[str]) -> list[Any]:
    model = _model(ENGLISH_EMBEDDER)
    return [model.run(model.tokens(text)) for text in texts]


def rerank(query: str, texts: list[str]) -> list[float]:
    """Score how well the leading texts answer the query, for as many as there is time for."""
    model, scores, spent = _model(RERANKER), [], 0
    asked = model.tokens(query)[:64]
    for text in texts:
        pair = [START, *asked, END, END, *model.tokens(text)[:128], END]
        if (spent := spent + len(pair)) > RERANK_TOKENS:
            break
        scores.append(float(model.run(pair)[0]))
    return scores


class _Model:
    tokenizer_file = "sentencepiece.bpe.model"

    def __init__(self, repo: str) -> None:
        # Its builds report their use to Microsoft unless this is set before they load.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        folder = _prepare(repo, self.tokenizer_file)
        self._tokenizer = self.load_tokenizer(str(folder / "tokenizer.model"))
        options = onnxruntime.SessionOptions()
        # Texts this short gain little from more threads, and lose much on a busy machine.
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, ["CPUExecutionProvider"]
        )

    def load_tokenizer(self, file: str) -> Any:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(file)

    def tokens(self, text: str) -> list[int]:
        # XLM-R numbers its vocabulary one higher than SentencePiece does.
        return [piece + 1 if piece else UNKNOWN for piece in self._tokenizer.encode(text[:4000])]

    def run(self, tokens: list[int]) -> Any:
        """Run one text. In 8 bits, a batch's texts would affect each other's results."""
        return self._session.run(None, {"tokens": [tokens]})[0][0]


class _EnglishModel(_Model):
    tokenizer_file = "tokenizer.json"

    def load_tokenizer(self, file: str) -> Any:
        import tokenizers

        return tokenizers.Tokenizer.from_file(file).compile()

    def tokens(self, text: str) -> list[int]:
        """Give a text's tokens, with those that mark its start and end."""
        return list(self._tokenizer.encode(text[:4000], padding=None).ids)


@functools.cache
def _load(repo: str) -> _Model:
    return _EnglishModel(repo) if repo == ENGLISH_EMBEDDER else _Model(repo)


def _model(repo: str) -> _Model:
    with _loading:
        try:
            return _load(repo)
        except ImportError as error:
            raise missing_extra("local", 'embed="local"') from error
        except OSError as error:
            from plainloop.models.local.weights import unusable

            raise unusable(repo, error) from error


def _prepare(repo: str, tokenizer_file: str) -> Path:
    """Return the converted model's folder. Once it is there, no start needs the network."""
    import huggingface_hub as hub
    from filelock import FileLock

    folder = hub.cached_assets_path("plainloop", "memory", repo)
    if (folder / "model.onnx").exists():
        return folder
    from plainloop.memory.convert import FILES, convert
    from plainloop.models.local.weights import download

    with FileLock(folder / "lock"):
        if not (folder / "model.onnx").exists():  # another process may have got there first
            tokenizer = download(repo, [tokenizer_file, *FILES])
            (folder / "tokenizer.model").write_bytes(tokenizer.read_bytes())
            convert(tokenizer.parent, folder / "model.partial")
            os.replace(folder / "model.partial", folder / "model.onnx")
    return folder
