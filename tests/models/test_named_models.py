"""The models that the manual, the examples and the template name can be used, and have a price."""

import asyncio
import re
from pathlib import Path

import pytest

from plainloop import Model
from plainloop.models.prices import retirement
from plainloop.models.providers import ALIASES, PROVIDERS, resolve

ROOT = Path(__file__).parents[2]
PATTERNS = ["README*.md", "docs/*.md", "examples/**/*.*", "src/plainloop/cli/**/*.*"]
SUFFIXES = {".md", ".py", ".txt", ".yaml", ".yml", ".toml", ".json"}
PREFIXES = "|".join(map(re.escape, [*PROVIDERS, *ALIASES]))
NAME = re.compile(rf"(?<![\w.-])(?:{PREFIXES}):\w[\w./:-]*\w", re.ASCII)
NAMES = {
    name
    for pattern in PATTERNS
    for path in ROOT.glob(pattern)
    if path.suffix in SUFFIXES
    for name in NAME.findall(path.read_text(encoding="utf-8"))
}
ELSEWHERE = "http://127.0.0.1:9/v1"  # never contacted


def test_the_names_are_found():
    assert {"deepseek:deepseek-flash", "qwen:qwen3.7-plus"} <= NAMES


@pytest.mark.parametrize("name", sorted(name for name in NAMES if "embedding" not in name))
def test_a_named_model_has_a_price_and_is_not_retired(name):
    assert asyncio.run(Model(name, base_url=ELSEWHERE).prepare()).rates
    assert retirement(resolve(name, ELSEWHERE)) is None


@pytest.mark.parametrize("name", ["deepseek:deepseek-chat", "qwen:qwen-plus", "kimi:kimi-k2.5"])
def test_a_retired_model_is_known_as_such(name):
    assert name.partition(":")[2] in retirement(resolve(name, ELSEWHERE))
