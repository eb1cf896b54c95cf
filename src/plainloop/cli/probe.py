"""`plainloop probe MODEL`: try a live model, and print a report that is safe to paste."""

import argparse
import asyncio
import os
import platform
from importlib.metadata import version
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlsplit

from plainloop._util.anonymize import anonymize
from plainloop.cli.options import Commands, add_command, json_object
from plainloop.cli.terminal import out, out_json, say
from plainloop.errors import SetupError
from plainloop.messages import Json, ModelInfo
from plainloop.models.model import Model

if TYPE_CHECKING:
    from plainloop.evals.probe import Finding

TIMEOUT = 120


def add_commands(commands: Commands) -> None:
    add = add_command(commands, probe).add_argument
    add("model", metavar="MODEL", help='"provider:model", "local", or a bare name with --base-url')
    add("--base-url", metavar="URL", help="the server's address")
    add("--api-key-env", metavar="NAME", help="the environment variable that holds the key")
    add("--price", nargs=2, type=float, metavar=("IN", "OUT"), help="US dollars per million tokens")
    add("--options", metavar="JSON", help="""for Model, as in '{"reasoning_effort": "low"}'""")
    add(
        "--max-cost-cents", type=float, metavar="N", help="the ceiling (default: 1 to 10, by price)"
    )


def probe(args: argparse.Namespace) -> int:
    """Try a live model, for about a cent, and say what works."""
    options = _model_options(args)
    private = _private_values(args.model, options)
    try:
        return asyncio.run(_report(Model(args.model, **options), args, private))
    except SetupError as error:
        raise SetupError(anonymize(str(error), private)) from None


def _model_options(args: argparse.Namespace) -> Json:
    options = {"timeout": TIMEOUT} | json_object("--options", args.options or "{}")
    if taken := options.keys() & {"name", "fallback"}:
        raise SetupError(f"A probe tries one model: leave {taken.pop()} out of --options.")
    if "self" in options:  # Python would take it for the Model itself
        raise SetupError("Model has no option named self: leave it out of --options.")
    if args.base_url:
        options["base_url"] = args.base_url
    if args.price:
        options["price"] = tuple(args.price)
    if args.api_key_env:
        if not os.environ.get(args.api_key_env):  # it may be the key itself, so it is not shown
            raise SetupError("--api-key-env takes the name of a variable that is set.")
        options["api_key"] = os.environ[args.api_key_env]
    return options


def _private_values(name: str, options: Json) -> list[str]:
    """List what this user has told us that a stranger should not learn."""
    values = [options.get("api_key"), platform.node()]
    values += [str(folder) for folder in (Path.home(), Path.cwd()) if folder.name]
    if name.lower().endswith(".gguf"):
        file = PureWindowsPath(name.removeprefix("local:"))  # it splits at both kinds of slash
        values.append(name.removeprefix("local:").removesuffix(file.name)[:-1])
    if isinstance(headers := options.get("extra_headers"), dict):
        values += headers.values()
    try:
        url = urlsplit(str(options.get("base_url", "")))
    except ValueError:
        raise SetupError("--base-url must be a URL, such as http://localhost:8080/v1.") from None
    values += [url.hostname, url.username, url.password, *url.path.split("/")]
    values += [value for _, value in parse_qsl(url.query)]
    # A short value, or a usual part of a path, would blank ordinary words.
    usual = ("openai", "anthropic", "chat", "completions")
    return [
        value
        for value in values
        if isinstance(value, str) and len(value) > 3 and value not in usual
    ]


async def _report(model: Model, args: argparse.Namespace, private: list[str]) -> int:
    from plainloop.evals.probe import MAX_TOKENS, Probe

    info = await model.prepare()
    checks = Probe(model, info, args.max_cost_cents)
    name = anonymize(args.model, private)
    setup = (
        f"plainloop {version('plainloop')}, Python {platform.python_version()}, {platform.system()}"
    )
    announce = say if args.json else out
    announce(f"Probing {name} ({setup}).")
    announce(_state_cost(info, checks.max_cents, MAX_TOKENS) + "\n")

    findings = []
    try:
        async for finding in checks.findings():
            findings.append(finding.replace(detail=anonymize(finding.detail, private)))
            if not args.json:
                out(_format_finding(findings[-1]))
    finally:
        await model.aclose()

    ok = all(finding.status in ("ok", "skipped") for finding in findings)
    cents = checks.cents if info.rates else None
    if args.json:
        spending = {
            "max_cost_cents": checks.max_cents,
            "cost_cents": cents,
            "tokens": checks.tokens,
        }
        out_json({"model": name, "setup": setup, "ok": ok, **spending, "checks": findings})
    else:
        cost = f" and {cents:.3g} cents" if cents else ""
        out(f"\nIt used {checks.tokens:,} tokens{cost}.")
    return 0 if ok else 1


def _state_cost(info: ModelInfo, max_cents: float | None, max_tokens: int) -> str:
    if max_cents is None:
        return f"Its price is unknown. This uses at most {max_tokens:,} tokens, usually a tenth."
    if not any(rate.input or rate.output for rate in info.rates):
        return "This costs nothing."
    cents = f"{max_cents:g} US cent{'' if max_cents == 1 else 's'}"
    if not info.obeys_cap:
        return f"This stops at {cents}. The model obeys no cap, so its last reply can pass that."
    return f"This costs at most {cents}."


def _format_finding(finding: "Finding") -> str:
    line = f"{finding.status:<9}{finding.check:<16}{finding.detail}"
    return f"{line}\n{'':<25}Remedy: {finding.remedy}" if finding.remedy else line
