"""Find the GGUF file for what follows "local:". It is downloaded and converted at most once."""

import re
import sys
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from filelock import FileLock

from plainloop.errors import SetupError
from plainloop.models.local.convert import convert

USUAL_QUANTS = ("Q4_K_M", "Q8_0")
# The repos that we convert, by a pattern for their name, and the files that it takes.
CHECKPOINTS = {
    r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct": [
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ],
    r"HuggingFaceTB/SmolLM3-3B": [
        "config.json",
        "tokenizer.json",
        "chat_template.jinja",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    ],
}

_REPO = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?::([\w.-]+)|/(.+\.gguf))?")
_SHARD = re.compile(r"-\d{5}-of-\d{5}")


def locate(source: str) -> Path:
    """Return the file for a path, `repo`, `repo:QUANT` or `repo/file.gguf`. It may take minutes."""
    try:
        file = Path(source).expanduser()
        if not file.is_file():
            file = _fetch_once(source)
        with file.open("rb") as opened:
            if opened.read(4) != b"GGUF":
                raise SetupError(f"{file} is not a GGUF file; name one, or a repo that holds one.")
        return file.resolve()
    except OSError as error:
        raise unusable(source, error) from error


def unusable(model: str, error: OSError) -> SetupError:
    """Explain a disk error that keeps a model from being used."""
    return SetupError(
        f"The model {model} cannot be stored or read ({error.strerror or error}); free some "
        "disk space, check the permissions, or set HF_HOME to another folder."
    )


def _fetch_once(source: str) -> Path:
    if not (named := _REPO.fullmatch(source)):
        raise SetupError(
            f"There is no model file at {source}; after local: name a GGUF file, or a Hugging "
            "Face repo as owner/name, owner/name:QUANT or owner/name/file.gguf."
        )
    folder = hub.cached_assets_path("plainloop", "models", "gguf")
    name = quote(source, safe="")
    # Written last, so it vouches for a whole model. With it no later start needs the network.
    receipt = folder / f"{name}.path"
    if file := _read_receipt(receipt):
        return file
    with FileLock(folder / f"{name}.lock"):
        if file := _read_receipt(receipt):  # another process got there first
            return file
        if files := checkpoint_files(source):
            file = _convert(download(source, files).parent, folder / f"{name}.gguf")
        else:
            file = _download_gguf(*named.groups())
        receipt.write_text(str(file.absolute()), "utf-8")
        return file


def _read_receipt(receipt: Path) -> Path | None:
    file = Path(receipt.read_text("utf-8", "replace")) if receipt.exists() else None
    return file if file and file.is_file() else None


def checkpoint_files(repo: str) -> list[str]:
    """List the files to convert, or none if this is not a repo that we convert."""
    for pattern, files in CHECKPOINTS.items():
        if re.fullmatch(pattern, repo, re.IGNORECASE):
            return files
    return []


def _convert(folder: Path, target: Path) -> Path:
    partial = target.with_suffix(".partial")
    try:
        convert(folder, partial)
        return partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _download_gguf(repo: str, quant: str | None, path: str | None) -> Path:
    try:
        listed = hub.list_repo_files(repo)
    except Exception as error:
        raise _unreachable(repo, error) from error
    models: dict[str, list[str]] = {}  # a large model comes in numbered parts
    for file in sorted(listed):
        if file.endswith(".gguf") and "mmproj" not in file:
            models.setdefault(_SHARD.sub("", file), []).append(file)
    if path:
        found = [name for name in models if name == _SHARD.sub("", path)]
    else:
        endings = [
            rf"(^|[-_./]){re.escape(q)}\.gguf$" for q in ([quant] if quant else USUAL_QUANTS)
        ]
        found = [name for end in endings for name in models if re.search(end, name, re.IGNORECASE)]
        if not quant and len(models) == 1:
            found = list(models)
    if not models:
        raise SetupError(f"{repo} holds no GGUF file; name a repo that does, often {repo}-GGUF.")
    if not found:
        raise SetupError(f"Name a file of {repo} as local:{repo}/FILE: {', '.join(models)}.")
    return download(repo, models[found[0]])


def download(repo: str, files: list[str]) -> Path:
    """Download the files that the cache lacks, and return the path of the first."""
    cached = [hub.try_to_load_from_cache(repo, file) for file in files]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0]))
    try:
        size = sum(hub.get_hf_file_metadata(hub.hf_hub_url(repo, file)).size or 0 for file in files)
        print(f"Downloading {repo} ({size / 1e9:.2f} GB), this once.", file=sys.stderr)
        paths = [hub.hf_hub_download(repo, file) for file in files]
    except Exception as error:  # the hub, its HTTP client and its Rust downloader share no base
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise  # it is the disk
        raise _unreachable(repo, error) from error
    return Path(paths[0])


def _unreachable(repo: str, error: Exception) -> SetupError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return SetupError(
            f"{repo} is neither a path here nor a repo that Hugging Face will serve (HTTP "
            f"{status}); check the name, or set HF_TOKEN if it is private or gated."
        )
    return SetupError(
        f"{repo} could not be downloaded ({type(error).__name__}); check the network and the "
        "proxy, or set HF_ENDPOINT to a mirror (in China, https://hf-mirror.com)."
    )
