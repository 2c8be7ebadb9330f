import copy
import json
import re

import jsonschema
import pytest
import yaml
from support import ROOT, Launch, hvdrun

CONFIG = ROOT / "config"
SCHEMA = json.loads((CONFIG / "job.schema.json").read_text())
VALIDATOR = jsonschema.Draft202012Validator(SCHEMA)


@pytest.fixture
def dry_run(tmp_path):
    def run(content, *options):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return hvdrun(path, "--dry-run", *options, timeout=60)

    return run


def test_a_job_runs_beside_its_file_and_flags_override_it(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "hosts").write_text("localhost slots=3\n")
    (tmp_path / "job.yml").write_text(
        """command: sh -c 'echo "$0" $PWD $A $B $C' $HOME\n"""
        "hostfile: hosts\nworkdir: sub\nenv: {A: 0123, B: no, C: file}\n"
    )
    result = hvdrun(tmp_path / "job.yml", "-x", "C=flag", env={"A": "inherited"}).check()
    assert result.out(2) == [f"$HOME {tmp_path}/sub 0123 no flag"]
    assert hvdrun("-np", 1, "-f", tmp_path / "job.yml", "echo", "x").stdout == "[0]<stdout>:x\n"


def test_hosts_keep_their_names_and_anchors_work(dry_run):
    text = "command: x\nhosts: [no, 0123:2, &h {name: a, gpus: [3, 5]}, {<<: *h, name: b}]"
    assert yaml.safe_load(dry_run(text, "--slots-per-host=7").check().stdout)["hosts"] == [
        {"name": "no", "slots": 7},
        {"name": "0123", "slots": 2},
        {"name": "a", "slots": 2, "gpus": ["3", "5"]},
        {"name": "b", "slots": 2, "gpus": ["3", "5"]},
    ]


@pytest.mark.parametrize("example", sorted(CONFIG.glob("examples/*.yaml")), ids=lambda p: p.name)
def test_examples_are_valid_and_so_is_what_they_resolve_to(example, dry_run):
    VALIDATOR.validate(yaml.safe_load(example.read_text()))
    odd = '\t"é\\\n\r\x1b\x7f\x85\xa0\ufeff😀'
    resolved = hvdrun(example, "--dry-run", "-x", f"A={odd}").check().stdout
    VALIDATOR.validate(yaml.safe_load(resolved))
    assert yaml.safe_load(resolved)["env"]["A"] == odd
    assert dry_run(resolved).check().stdout == resolved


def test_a_job_with_tiny_timeouts_from_the_environment_resolves_to_a_valid_file(dry_run):
    variables = {"HOROVOD_START_TIMEOUT": 0.01, "HOROVOD_ELASTIC_TIMEOUT": 0.01}
    resolved = hvdrun("-np", 2, "--min-np", 1, "--dry-run", "true", env=variables).check().stdout
    assert dry_run(resolved).check().stdout == resolved


def test_a_file_means_the_same_however_it_is_saved(dry_run):
    text = "command: echo é😀\nnp: 2\nhosts:\n  - a:2\nenv:\n  A: |\n    one\n    two\n"
    expected = dry_run(text).check().stdout
    assert "é😀" in expected
    dos = text.replace("\n", "\r\n")
    blanks = text.replace("2\n", "2 \t \n\t\n").replace("np: ", "np:\t")
    encoded = [f"\ufeff{dos}".encode(name) for name in ("utf-8", "utf-16-le", "utf-16-be")]
    encoded.append("# café\n".encode("cp1252") + text.encode())
    for saved in [dos, blanks, f"---\n{text}...\n", *encoded]:
        assert dry_run(saved).check().stdout == expected


BROKEN = {
    "unknown key": ("command: x\nhost: [a]", ":2:1: unknown key 'host'; did you mean 'hosts'?"),
    "nested key": ("command: x\nconnect:\n  prot: 1", ":3:3: unknown key 'prot'; did you mean"),
    "duplicate": ("command: x\nnp: 1\nnp: 2", ":3:1: duplicate key 'np', first at"),
    "wrong type": ("command: x\nnp: [1]", ":2:5: expected a whole number or auto, not a list"),
    "wrong value": ("command: x\ngrace_period: soon", ":2:15: expected seconds"),
    "blank in host": ("command: x\nhosts:\n- a: 8", "NAME:SLOTS is written without a blank"),
    "both": ("command: x\nsoftware: {conda: a, venv: b}", "not both"),
    "no value": ("command: x\nenv: {A:1}", "'A:1' has no value"),
    "open quote": ("command: echo 'a", ":1:10: a ' is never closed"),
    "open string": ('command: "echo a\n', "check the indentation, quotes and brackets"),
    "syntax": ("command: [x\nnp: 2", "check the indentation, quotes and brackets"),
    "tab": ("command: x\nenv:\n\tA: 1", ":3:1: YAML is indented with spaces"),
    "no-break space": ("name:\xa0x\ncommand: x", "no-break space"),
    "surrogates": (json.dumps({"command": "echo 😀"}), "write the character itself"),
    "empty": ("", ":1:1: expected a mapping"),
    "no command": ("np: 2", "no command"),
    "documents": ("command: x\n---\ncommand: y", "second document"),
    "stray comma": (",", "job.yaml"),
    "version": ("future: 1\nversion: 2", "version 1, not '2'"),
    "elastic": ("command: x\nelastic: {max_np: 1}", "needs 'discovery_script' or 'min_np'"),
    "two sources": ("command: x\nhosts: a\nelastic: {discovery_script: b}", "not both"),
    "cooldown": ("command: x\nelastic: {min_np: 1, cooldown_range: [5]}", "shortest and"),
    "binary": ("PK\3\4\0\0", "not text"),
    "windows-1252": ("command: echo café".encode("cp1252"), ":1:10: this value has a damaged"),
    "utf-16 without a mark": ("command: x".encode("utf-16-le"), "with a byte-order mark"),
    "cycle": ("a: &a [*a]", "cannot hold itself"),
    "two gpus in one": ("command: x\nhosts: [{name: a, gpus: ['GPU-a,GPU-b']}]", "number or UUID"),
    "huge value": ("command: x\nnp: " + "9" * 500, "...'"),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_file_gets_one_clear_message(case, dry_run):
    text, message = BROKEN[case]
    [line] = dry_run(text).check(2).stderr.splitlines()
    assert message in line


def test_the_schema_and_the_docs_table_are_those_of_the_table_of_options():
    with Launch([ROOT / "scripts/generate", "--check"]) as check:
        check.finish().check()


def mappings():
    """A job, the mapping in it, and the keys that the schema allows there."""
    job = {"command": "x"}
    yield job, job, SCHEMA["properties"]
    job = {"command": "x", "hosts": [{"name": "a"}]}
    yield job, job["hosts"][0], SCHEMA["$defs"]["host_mapping"]["properties"]
    for name, section in SCHEMA["properties"].items():
        if "properties" in section:
            job = {"command": "x", name: {"min_np": 1} if name == "elastic" else {}}
            yield job, job[name], section["properties"]


def test_the_schema_and_the_parser_know_the_same_keys(dry_run):
    for job, mapping, keys in mappings():
        mapping["unheard_of"] = 1
        listed = re.search(r"the keys here are (.*)\)", dry_run(json.dumps(job)).check(2).stderr)
        assert set(listed[1].split(", ")) == set(keys)
        assert not VALIDATOR.is_valid(job)


def test_the_schema_and_the_parser_take_the_same_values(dry_run):
    for job, mapping, keys in mappings():
        original = copy.copy(mapping)
        # The first must exist, and the others have a syntax that a schema cannot express.
        for key in set(keys) - {"hostfile", "hosts", "user"}:
            for value in [True, 70000, -3, 0.5, "soon", [2], {"a": "b"}]:
                mapping[key] = value
                if key == "name" and value == -3:
                    continue
                route = ["--via", "agent"] if key == "queue" else []
                accepted = dry_run(json.dumps(job), *route, "-H", "h[1-20]:4000").status == 0
                assert accepted == VALIDATOR.is_valid(job), job
            mapping.clear()
            mapping.update(original)
