"""Writes the files that follow from config/job/job_options.cpp. --check names a stale one."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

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


def resolve_links(text: str) -> str:
    """The code names a page by its file's name alone, so that moving a page rebuilds nothing."""
    pages = {page.name: os.path.relpath(page, REFERENCE) for page in ROOT.glob("docs/**/*.md")}

    def resolve(link: re.Match[str]) -> str:
        name = Path(link[1] or "command-line.md").name
        return f"]({pages.get(name, link[1])}{link[2] or ''})"

    return re.sub(r"\]\(([\w./-]+\.md)?(#[\w-]+)?\)", resolve, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    listed = json.loads(subprocess.check_output(["hvdrun", "--list-options"], timeout=60))
    page = OPTIONS_PAGE.format(
        options=docs_tables(listed["job"], False), settings=docs_tables(listed["job"], True)
    )
    schema = format_schema(job_schema(**listed)) + "\n"
    files = {"docs/reference/options.md": resolve_links(page), "config/job.schema.json": schema}
    for name, text in files.items():
        if not check:
            (ROOT / name).write_text(text, "utf-8")
        elif (ROOT / name).read_text("utf-8") != text:
            raise SystemExit(f"{name} is stale: run scripts/generate")


if __name__ == "__main__":
    main()
