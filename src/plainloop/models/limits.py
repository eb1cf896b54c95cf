"""The windows and output limits of hosted models, by family.

A limit that is too high is corrected by a provider's refusal, which is free. One that is too low
would refuse a prompt that fits, so in doubt a row holds the higher figure, or none.
"""

from typing import NamedTuple


class Limits(NamedTuple):
    context_window: int | None
    output_limit: int | None
    reasons: bool = False  # it thinks by default


# The first pattern that matches the start of a name, without its publisher, applies.
# fmt: off
LIMITS = {
    r"gpt-oss":                                         Limits(131_072, 32_768, reasons=True),
    r"gpt-3\.?5":                                       Limits(16_385, 4096),
    r"gpt-4(-0613)?$":                                  Limits(8192, 4096),
    r"gpt-4-|gpt-4o-2024-05":                           Limits(128_000, 4096),
    r"gpt-4o|gpt-5[\d.]*-chat":                         Limits(128_000, 16_384),
    r"gpt-4\.1":                                        Limits(1_047_576, 32_768),
    r"gpt-5(\.[1-3])?(-|$)|gpt-5\.4-(mini|nano)":       Limits(400_000, 128_000, reasons=True),
    r"gpt-[56]":                                        Limits(1_050_000, 128_000, reasons=True),
    r"o[134](-|$)":                                     Limits(200_000, 100_000, reasons=True),

    r"claude-3-(haiku|opus|sonnet)":                    Limits(200_000, 4096),
    r"claude-3":                                        Limits(200_000, 8192),
    r"claude-(haiku|opus)-4[-.]5":                      Limits(200_000, 64_000),
    r"claude-sonnet-4[-.]5":                            Limits(1_000_000, 64_000),
    r"claude-[a-z]+-4[-.][6-8]":                        Limits(1_000_000, 128_000),
    r"claude-[a-z]+-5":                                 Limits(1_000_000, 128_000, reasons=True),

    r"gemini-(2\.5|3|flash|pro-latest)":                Limits(1_048_576, 65_536, reasons=True),
    r"gemini-4":                                        Limits(1_048_576, None, reasons=True),

    r"deepseek-(flash|v4)":                             Limits(1_000_000, 393_216, reasons=True),
    r"deepseek-chat$":                                  Limits(1_000_000, None),
    r"deepseek-(r1|reasoner)":                          Limits(None, None, reasons=True),

    r"qwen-(plus|flash)(-latest)?$":                    Limits(1_000_000, 32_768),
    r"qwen3\.[56]-(plus|flash)|qwen3\.7-max":           Limits(1_000_000, 65_536, reasons=True),
    r"qwen(3\.[78]|4)-(plus|flash|max)":                Limits(1_000_000, 131_072, reasons=True),

    r"moonshot-v1-8k":                                  Limits(8192, 2048),
    r"kimi-k2(\.[5-7]|-thinking)":                      Limits(262_144, 262_144, reasons=True),
    r"kimi-k3":                                         Limits(1_048_576, 1_048_576, reasons=True),

    r"glm-4(-(air|plus|flash|long)|$)":                 Limits(None, 4095),
    r"glm-4\.5":                                        Limits(131_072, 32_000, reasons=True),
    r"glm-(4\.[67]|5\.1|5v?(-|$))":                     Limits(204_800, 128_000, reasons=True),
    r"glm-5\.[2-4]":                                    Limits(1_048_576, 128_000, reasons=True),

    r"doubao-seed-2[-.]0":                              Limits(256_000, 128_000, reasons=True),
    r"doubao-seed-2[-.]1":                              Limits(1_024_000, 256_000, reasons=True),

    r"minimax-m2":                                      Limits(204_800, None, reasons=True),
    r"minimax-m[34]":                                   Limits(1_000_000, 128_000, reasons=True),

    r"mistral-large-(4|latest)":                        Limits(1_048_576, 1_048_576, reasons=True),
    r"mistral-(small|medium)-(latest|26)":              Limits(262_144, 262_144),

    r"grok-4\.(20|3).*non-reasoning":                   Limits(1_000_000, 1_000_000),
    r"grok-4\.(20|3)":                                  Limits(1_000_000, 1_000_000, reasons=True),
    r"grok-4\.[5-7]":                                   Limits(500_000, 500_000, reasons=True),

    r".*(thinking|-r1\b)|qwq|magistral":                Limits(None, None, reasons=True),
}
# fmt: on
