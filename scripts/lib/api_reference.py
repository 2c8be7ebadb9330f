"""Makes the pages of the API reference from docstrings, and from the comments of hvd.h.

It parses the source and imports none of it, so it needs no framework. Docstrings are Markdown.
"""

from __future__ import annotations

import ast
import copy
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "python/horovod"
NOTICE = "<!-- scripts/generate writes this page from {}. -->\n"
SHARED = "The module also has [the names that all modules share](horovod.md)."

#: For each module, an opening and its sections. A section lists sources, each of which is a file
#: and optionally the names to take from it, or with `-` to leave out. `Class.*` takes a class's
#: methods as functions, which is how the adapters export them.
PAGES: dict[str, tuple[str, dict[str, list[str]]]] = {
    "horovod": (
        "Every framework's module, such as `horovod.torch`, has the names of the first four "
        "sections.",
        {
            "The job": ["common/_basics.py"],
            "Process sets": ["common/process_sets.py"],
            "Objects": ["common/_objects.py broadcast_object allgather_object"],
            "Errors": ["common/exceptions.py"],
            "horovod.common.elastic": ["common/elastic/_state.py", "common/elastic/_loop.py"],
            "horovod.run": ["runner/_call.py run"],
            "horovod.data": ["data/data_loader_base.py"],
            "horovod.common.util": ["common/util.py"],
            "horovod.runner.common.util.env": ["runner/common/util/env.py"],
        },
    ),
    "horovod.torch": (
        f"[The guide](pytorch.md) has an example. {SHARED} `horovod.numpy` has the same "
        "collectives, messages and `broadcast_parameters`, for NumPy arrays.",
        {
            "The optimizer and its methods": [
                "torch/optimizer.py DistributedOptimizer _Distributed.* -zero_grad",
            ],
            "Training": [
                "torch/functions.py",
                "torch/mpi_ops.py join",
                "torch/sync_batch_norm.py",
                "torch/compression.py Compression",
            ],
            "Collectives": [
                "common/_collectives.py Collectives.* -join",
                "common/_rooted.py RootedCollectives.*",
                "torch/mpi_ops.py sparse_allreduce_async",
                "common/_handles.py poll synchronize",
            ],
            "Send and receive": ["common/_messages.py Messages.*"],
            "horovod.torch.elastic": [
                "torch/elastic/__init__.py",
                "torch/elastic/state.py",
                "torch/elastic/sampler.py",
            ],
            "horovod.torch.checkpoint": [
                "torch/checkpoint/_writer.py SnapshotWriter",
                "torch/checkpoint/_reader.py SnapshotReader",
            ],
        },
    ),
    "horovod.tensorflow": (
        f"[The guide](tensorflow.md) has an example. {SHARED}",
        {
            "Training": [
                "tensorflow/_tape.py",
                "tensorflow/_optimizer.py",
                "tensorflow/sync_batch_norm.py",
                "tensorflow/compression.py Compression",
            ],
            "Variables and objects": ["tensorflow/functions.py", "tensorflow/_hook.py"],
            "Collectives": ["tensorflow/mpi_ops.py"],
            "horovod.tensorflow.elastic": ["tensorflow/elastic.py"],
        },
    ),
    "horovod.keras": (
        f"[The guide](keras.md) has an example. {SHARED} `horovod.tensorflow.keras` has the same "
        "names. `Compression` and `elastic.run` are those of the back end's module.",
        {
            "The optimizer": ["keras/__init__.py"],
            "Functions": ["_keras/functions.py Functions.*"],
            "horovod.keras.callbacks": ["_keras/callbacks.py"],
            "horovod.keras.elastic": ["_keras/elastic.py"],
        },
    ),
    "horovod.jax": (
        f"[The guide](jax.md) has an example. {SHARED}",
        {
            "Training": [
                "jax/_optimizer.py",
                "jax/_parameters.py",
                "jax/compression.py Compression",
            ],
            "Collectives": ["jax/_collectives.py -is_key"],
            "horovod.jax.elastic": ["jax/elastic.py"],
        },
    ),
    "horovod.mxnet": (
        f"[The guide](mxnet.md) has an example. {SHARED}",
        {
            "Training": ["mxnet/_training.py", "mxnet/compression.py Compression"],
            "Collectives": ["mxnet/mpi_ops.py"],
        },
    ),
    "horovod.ray": (
        "[The guide](ray.md) has an example.",
        {
            "Executors": [
                "ray/runner.py RayExecutor",
                "ray/elastic.py ElasticRayExecutor",
                "ray/worker.py",
            ],
            "horovod.ray.ray_logger": ["ray/ray_logger.py log"],
            "horovod.ray.elastic_v2": ["ray/elastic_v2.py"],
            "horovod.runner.elastic.discovery": ["runner/elastic/discovery.py"],
        },
    ),
    "horovod.spark": (
        "[The guide](spark.md) has examples.",
        {
            "Functions": ["spark/runner.py"],
            "horovod.spark.task": ["spark/task.py"],
            "Estimators": ["spark/common/_estimator.py", "spark/common/_model.py"],
            "horovod.spark.torch": ["spark/torch/estimator.py"],
            "horovod.spark.keras": ["spark/keras/estimator.py"],
            "horovod.spark.common.store": ["spark/common/store.py -RemoteStore"],
            "horovod.spark.common.backend": ["spark/common/backend.py"],
            "horovod.spark.common.datamodule": ["spark/common/datamodule.py"],
        },
    ),
}


def definitions(node: ast.Module | ast.ClassDef) -> dict[str, ast.FunctionDef | ast.ClassDef]:
    """Of overloads, the last is the implementation."""
    kinds = ast.FunctionDef, ast.ClassDef
    return {each.name: each for each in node.body if isinstance(each, kinds)}


def documented(node: ast.Module | ast.ClassDef) -> list[ast.FunctionDef | ast.ClassDef]:
    found = definitions(node).values()
    return [each for each in found if ast.get_docstring(each) and not each.name.startswith("_")]


def signature(name: str, function: ast.FunctionDef) -> str:
    arguments = copy.deepcopy(function.args)
    arguments.args = [each for each in arguments.args if each.arg not in ("self", "cls")]
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    lines = [f"{name}("]
    for part in re.split(r"(?<=,) ", ast.unparse(arguments) + ")"):
        if len(lines[-1]) + len(part) > 80:
            lines.append("    " + part)
        else:
            lines[-1] += part if lines[-1].endswith("(") else " " + part
    return "```python\n{}\n```".format("\n".join(lines))


def spark_parameters(node: ast.ClassDef) -> list[str]:
    """A table of the class's `name = Option(doc, default)`, if it has any."""
    rows = []
    for statement in node.body:
        if not (isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call)):
            continue
        name, call = ast.unparse(statement.targets[0]), statement.value
        if ast.unparse(call.func) == "Option" and not name.startswith("_"):
            default = f"`{ast.unparse(call.args[1])}`" if call.args[1:] else ""
            doc = ast.literal_eval(call.args[0])
            rows.append(f"| `{name}` | {doc[0].upper()}{doc[1:]} | {default} |")
    return ["\n".join(["| Parameter | Meaning | Default |", "|---|---|---|", *rows])] * bool(rows)


def entry(node: ast.FunctionDef | ast.ClassDef, owner: str = "") -> list[str]:
    """The paragraphs about a function, a method, or a class and its methods."""
    name = f"{owner}.{node.name}" if owner else node.name
    heading = f"{'####' if owner else '###'} `{name}`"
    doc = ast.get_docstring(node) or ""
    if isinstance(node, ast.FunctionDef):
        is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
        return [heading, doc] if is_property else [heading, signature(node.name, node), doc]
    paragraphs = [heading, doc, *spark_parameters(node)]
    if isinstance(constructor := definitions(node).get("__init__"), ast.FunctionDef):
        paragraphs.insert(1, signature(name, constructor))
    options = definitions(parse("spark/common/_params.py"))
    for base in (options.get(ast.unparse(each)) for each in node.bases):
        paragraphs += spark_parameters(base) if isinstance(base, ast.ClassDef) else []
    return paragraphs + [part for method in documented(node) for part in entry(method, name)]


def parse(file: str) -> ast.Module:
    return ast.parse((PACKAGE / file).read_text("utf-8"))


def section(sources: list[str]) -> list[str]:
    """It opens with its first file's docstring, less the line that says what that file is for."""
    opening = ast.get_docstring(parse(sources[0].split()[0])) or ""
    paragraphs = opening.split("\n\n", 1)[1:]
    for file, *words in map(str.split, sources):
        module = parse(file)
        nodes = [] if any(word[0] != "-" for word in words) else documented(module)
        for word in (each for each in words if each[0] != "-"):
            node = definitions(module)[word.removesuffix(".*")]
            if isinstance(node, ast.ClassDef) and word.endswith(".*"):
                nodes += documented(node)
            else:
                nodes.append(node)
        paragraphs += [
            part for node in nodes if f"-{node.name}" not in words for part in entry(node)
        ]
    return paragraphs


def python_page(module: str) -> str:
    opening, sections = PAGES[module]
    paragraphs = [NOTICE.format("the package's docstrings") + f"# {module}", opening]
    for heading, sources in sections.items():
        paragraphs += [f"## {heading}", *section(sources)]
    return "\n\n".join(paragraphs) + "\n"


def c_page() -> str:
    """The header, cut at its comments of the form `---- Heading ----`."""
    header = (ROOT / "runtime/include/hvd.h").read_text("utf-8")
    opening = header[: header.index("*/")]
    body = header[header.index("typedef enum hvd_status") : header.rindex("#ifdef __cplusplus")]
    first, *rest = re.split(r"/\* ---- (.*?) ----(.*?)\*/", body, flags=re.DOTALL)
    sections = [("Statuses", "", first), *zip(rest[::3], rest[1::3], rest[2::3])]

    def prose(comment: str) -> str:
        return re.sub(r"(?m)^ ?/?\* ?", "", comment).strip().replace("_*_", r"_\*_")

    paragraphs = [NOTICE.format("runtime/include/hvd.h") + "# hvd.h", prose(opening)]
    paragraphs.append("[The guide](c-api.md) says how to build against it.")
    for heading, comment, code in sections:
        paragraphs += [f"## {heading}", prose(comment), f"```c\n{code.strip()}\n```"]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def pages() -> dict[str, str]:
    return {**{f"{module}.md": python_page(module) for module in PAGES}, "hvd.h.md": c_page()}
