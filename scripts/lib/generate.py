"""Writes the job files' schema and the generated reference. --check names a stale file."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import api_reference

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "docs/reference"

OPTIONS_PAGE = """<!-- scripts/generate writes this page from config/job/job_options.cpp. -->
# Options

Every option of `hvdrun`. [The command line](command-line.md) says how they are spelled.

A key is the option's name in a [job file](job-files.md), where a dot stands for a section and a
switch is `true` or `false`. An option of elastic jobs is named as ignored in any other job.

{options}
## Settings

Each sets a variable for the workers, and is also a key of `--config-file`. A flag that is not given
sets nothing. [Compatibility](compatibility.md) says which have an effect.

{settings}"""

COMMANDS_PAGE = """<!-- scripts/generate writes this page from the commands' --help. -->
# Commands

```text
{overview}```

[Options](options.md) lists those of a job.

{sections}"""

#: A row of the table, with the keys that cli/help.cpp gives it.
Option = dict[str, Any]
Schema = dict[str, Any]


def ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def number(kind: str, low: int, high: int, pattern: str) -> Schema:
    """A number within a range, or a string that matches."""
    return {"type": [kind, "string"], "minimum": low, "maximum": high, "pattern": pattern}


#: The schema of each OptionValue::type, other than "integer MIN MAX" and "enum NAME...".
TYPES: dict[str, Schema] = {
    "version": {"const": 1},
    "boolean": {"type": "boolean"},
    "real": {"type": "number", "minimum": 0},
    "fraction": {"type": "number", "minimum": 0, "maximum": 1},
    "text": {"type": ["string", "number", "boolean"]},
    "words": {"anyOf": [ref("text"), {"type": "array", "items": ref("text")}]},
    "variables": {"type": "object", "additionalProperties": ref("text")},
    "duration": number("number", 0, 365 * 24 * 3600, r"^[0-9]*\.?[0-9]+ ?(ms|s|m|h)?$"),
    "cooldown": {"type": "array", "minItems": 2, "maxItems": 2, "items": ref("duration")},
    "np": number("integer", 1, 1 << 20, "^auto$"),
    "ranks_per_node": number("integer", 1, 4096, "^(gpu|cpu|auto|[0-9]+)$"),
    "node_range": number("integer", 1, 65536, "^[0-9]+(:[0-9]+)?$"),
    "streams": number("integer", 0, 3, "^[0-9][0-9:, ]*$"),
    "ports": number("integer", 1, 65535, "^[0-9]+([-:][0-9]+)?$"),
    "address": {"type": "string", "pattern": ":[0-9]+$"},
    "rank": number("integer", 0, (1 << 20) - 1, "^[0-9][-0-9, ]*$"),
    "ranks": {"anyOf": [ref("rank"), {"type": "array", "minItems": 1, "items": ref("rank")}]},
    "gpu": {"type": ["integer", "string"], "minimum": 0, "pattern": "^([0-9]+$|GPU-|MIG-)"},
    "gpus": {"type": "array", "minItems": 1, "items": ref("gpu")},
    "host": {"anyOf": [ref("text"), ref("host_mapping")]},
    "hosts": {"type": ["array", "string"], "minItems": 1, "items": ref("host")},
    "level": {"enum": ["TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"]},
    "controller": {"type": "string", "pattern": "^([Gg][Ll][Oo][Oo]|[Mm][Pp][Ii])$"},
}


def type_schema(text: str) -> Schema:
    kind, *words = text.split()
    if kind == "enum":
        return {"enum": words}
    return (
        {"type": kind, "minimum": int(words[0]), "maximum": int(words[1])} if words else ref(kind)
    )


def mapping_schema(options: list[Option], prefix: str = "") -> Schema:
    properties: Schema = {}
    exclusive: dict[str, list[str]] = {}
    for option in (each for each in options if each["key"] and each["key"].startswith(prefix)):
        name, dot, _ = option["key"].removeprefix(prefix).partition(".")
        if dot:
            properties[name] = mapping_schema(options, f"{prefix}{name}.")
            continue
        properties[name] = {"description": option["plain_help"], **type_schema(option["type"])}
        if option["exclusive_group"]:
            exclusive.setdefault(option["exclusive_group"], []).append(name)
    pairs = [{"required": names} for names in exclusive.values() if len(names) == 2]
    rules = {"not": {"anyOf": pairs}} if pairs else {}
    return {"type": "object", "additionalProperties": False, **rules, "properties": properties}


def job_schema(job: list[Option], host: list[Option]) -> Schema:
    schema = mapping_schema(job)
    keys = schema["properties"]
    keys["elastic"]["anyOf"] = [{"required": ["discovery_script"]}, {"required": ["min_np"]}]
    # conda would take a name that starts with a dash for an option.
    keys["software"]["properties"]["conda"].update(pattern="^(?!-)|/", minimum=0)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$comment": "scripts/generate writes this file from config/job/job_options.cpp.",
        "title": "hvdrun job file",
        "required": ["command"],
        **schema,
        "$defs": {**TYPES, "host_mapping": {"required": ["name"], **mapping_schema(host)}},
    }


def format_schema(value: Any, indent: str = "") -> str:
    """Each key and each type takes one line."""
    if not isinstance(value, dict) or "description" in value or value in TYPES.values():
        return json.dumps(value)
    inner = indent + "  "
    lines = [f'{inner}"{key}": {format_schema(item, inner)}' for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def docs_tables(options: list[Option], settings: bool) -> str:
    """A table for each group of options, or the one table of the settings."""
    tables: dict[str, str] = {}
    for option in (each for each in options if bool(each["worker_variable"]) == settings):
        flags = "`, `".join(option["flags"])
        usage = f"{flags} {option['placeholder']}".strip() if flags else ""
        cells = [f"`{text}`" if text else "" for text in (usage, option["key"])]
        if settings:
            needs = option["needs_key"] not in ("", option["key"])
            note = f"It needs `{option['needs_key']}`." if needs else option["details"]
            cells += [f"`{option['worker_variable']}`", note]
        else:
            # The page says once that each of torchrun's flags has its variable.
            is_named = option["variable"] and not option["variable"].startswith("PET_")
            variable = f"`${option['variable']}`, else " if is_named else ""
            cells += [f"{option['help']}. {option['details']}", variable + option["default"]]
        columns = "Variable |" if settings else "| Default"
        heading = f"| {option['group']} | Key | {columns} |\n|---|---|---|---|\n"
        row = " ".join(f"| {' | '.join(cells)} |".split())
        tables[option["group"]] = f"{tables.get(option['group'], heading)}{row}\n"
    return "\n".join(tables.values())


def hvdrun(*arguments: str) -> str:
    return subprocess.check_output(["hvdrun", *arguments], encoding="utf-8", timeout=60)


def commands_page() -> str:
    """The short help ends with the subcommands: on each line some names, a gap and a remark."""
    overview = hvdrun("--help")
    lines = overview.partition("\nCommands")[2].splitlines()[1:]
    names = [name for line in lines for name in line.strip().split("   ")[0].split()]
    sections = [f"## {name}\n\n```text\n{hvdrun(name, '--help')}```\n" for name in names]
    return COMMANDS_PAGE.format(overview=overview, sections="\n".join(sections))


def resolve_links(text: str, page: Path, pages: list[Path]) -> str:
    """The code names a page by its file's name alone, so that moving a page rebuilds nothing."""
    paths = {each.name: os.path.relpath(each, page.parent) for each in pages}

    def resolve(link: re.Match[str]) -> str:
        return f"]({paths.get(Path(link[1]).name, link[1])}"

    return re.sub(r"\]\(([\w./-]+\.md)", resolve, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    listed = json.loads(hvdrun("--list-options"))
    options = OPTIONS_PAGE.format(
        options=docs_tables(listed["job"], False), settings=docs_tables(listed["job"], True)
    )
    files = {
        REFERENCE / "options.md": options.replace("](#", "](command-line.md#"),
        REFERENCE / "commands.md": commands_page(),
        **{REFERENCE / "api" / name: text for name, text in api_reference.pages().items()},
    }
    pages = [*ROOT.glob("docs/**/*.md"), *files]
    files = {page: resolve_links(text, page, pages) for page, text in files.items()}
    files[ROOT / "config/job.schema.json"] = format_schema(job_schema(**listed)) + "\n"
    for path, text in files.items():
        if not check:
            path.write_text(text, "utf-8")
        elif not path.exists() or path.read_text("utf-8") != text:
            raise SystemExit(f"{path.relative_to(ROOT)} is stale: run scripts/generate")


if __name__ == "__main__":
    main()
