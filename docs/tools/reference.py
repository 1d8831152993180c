"""Writes docs/reference.md from the signatures and docstrings of the public names, and from the commands' help."""

import ast
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path
from typing import Protocol

import click

from unijob._adapter import protocols
from unijob._cli.main import main

PAGE = Path(__file__).parents[1] / "reference.md"
PROTOCOLS = [name for name, thing in vars(protocols).items() if Protocol in getattr(thing, "__bases__", ())]
MODULES = {
    "unijob": None,
    "unijob.testing": ["JobQueue"],
    "unijob.dashboard": ["wsgi", "asgi"],
    "unijob.contrib.django": ["install"],
    "unijob.contrib.sqlalchemy": ["install", "session", "async_session"],
    "unijob.contrib.mail": ["deliver_later", "configure", "TemporaryFailure", "RecipientRejected", "MailRefused"],
    "unijob.contrib.otel": ["install"],
    "unijob_celery": ["CeleryAdapter", "bridge"],
    "unijob_rq": ["RQAdapter"],
    "unijob_dramatiq": ["DramatiqAdapter", "bridge"],
    "unijob_huey": ["HueyAdapter", "bridge"],
    "unijob.adapter": ["Adapter", "Capabilities", "Worker", "deliver", "Counts", "Verdict", *PROTOCOLS],
}
# The other members of these classes are unijob's own.
ONLY = {
    "Job": "enqueue aenqueue using prepare before_enqueue after_enqueue around_perform on_failure",
    "Envelope": "id job queue priority enqueued_at run_at timeout attempt replace dumps loads",
    "Run": "id name queue priority attempt enqueued_at envelope arguments inline stopping report",
    "Failure": "type message traceback",
    "Flow": "enqueue aenqueue",
    "Prepared": "enqueue aenqueue",
    "Worker": "unpaused reserve deliver execute park_unreadable",
    **dict.fromkeys(["Retry", "Limit", "Rate", "Debounce", "LogFields"], ""),
}
_RANGE = re.compile(r"  \[[^]]*x[<>][^]]*\]")  # click's note on a number's bounds, such as [x>=1]


def definition(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def signature(name, function, width=100):
    """As the source has it, without `self` and the catch-all for misspelt options."""
    node = definition(function)
    node.args.posonlyargs, node.args.args = (
        [a for a in each if a.arg != "self"] for each in (node.args.posonlyargs, node.args.args)
    )
    node.args.kwarg = None if node.args.kwarg and node.args.kwarg.arg == "misspelt" else node.args.kwarg
    arguments = re.sub(r"(?<=[\w\]'])=", " = ", ast.unparse(node.args)).replace("'", '"')
    arguments = arguments.replace("_clock.", "")
    arguments = re.sub(r"= (_[A-Z_]+)", lambda found: f"= {_default(function.__globals__[found[1]])}", arguments)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    start = f"async {name}(" if isinstance(node, ast.AsyncFunctionDef) else f"{name}("
    if len(start + arguments + returns) > width:
        arguments = "\n    " + re.sub(r", (?=\*|\w+:)", ",\n    ", arguments) + ",\n"
    return f"{start}{arguments}){returns}"


def _default(value):
    return value if isinstance(value, int) else "..."


def prose(text):
    """An indented part of a docstring, or a paragraph that is no sentence, is an example."""
    parts = []
    for paragraph in re.split(r"\n\n+", text or ""):
        is_code = paragraph.startswith(" ") or not paragraph.endswith((".", ":"))
        parts += [f"```py\n{textwrap.dedent(paragraph)}\n```" if is_code else paragraph] if paragraph else []
    return "\n\n".join(parts).replace("\n```\n\n```py\n", "\n\n")


def members(cls):
    found = {}
    for base in reversed([each for each in cls.__mro__ if each.__module__.startswith("unijob.")]):
        body = definition(base).body
        for node, following in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.AnnAssign):
                kind = re.sub(r"Annotated\[(\w+).*", r"\1", ast.unparse(node.annotation))
                said = following.value.value if isinstance(following, ast.Expr) else ""
                found[node.target.id] = f"{node.target.id}: {kind}", said
            elif isinstance(node, ast.Assign) and isinstance(following, ast.Expr):  # a default with a docstring
                found[ast.unparse(node.targets[0])] = ast.unparse(node).replace("'", '"'), following.value.value
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.name.startswith("_"):
                if getter := getattr(inspect.getattr_static(base, node.name), "fget", None):
                    found[node.name] = f"{node.name}: {ast.unparse(node.returns)}", inspect.getdoc(getter)
                elif inspect.isfunction(method := getattr(base, node.name)):
                    found[node.name] = signature(node.name, method, width=1000), inspect.getdoc(method)
    wanted = ONLY[cls.__name__].split() if cls.__name__ in ONLY else [name for name in found if name[0] != "_"]
    for name in wanted:
        shown, said = found[name]
        paragraphs = (said or "").split("\n\n")
        if cls.__name__ not in ("Adapter", "Worker", *PROTOCOLS):  # whose further paragraphs are their contract
            paragraphs = paragraphs[:1]
        text = " ".join(" ".join(paragraphs).split())
        yield f"- `{shown}`  \n  {text}" if text else f"- `{shown}`"


def entry(module, name):
    thing = getattr(import_module(module), name)
    parts = [f"### {name}"]
    if inspect.isroutine(thing):
        parts.append(f"```py\n{signature(f'{module}.{name}', thing)}\n```")
    elif inspect.isclass(thing) and issubclass(thing, BaseException):
        parts.append(f"A subclass of `{'` and `'.join(base.__name__ for base in thing.__bases__)}`.")
    elif name in PROTOCOLS:
        parts.append("An adapter implements this optional protocol by having its methods.")
    attaches = module != "unijob.adapter" and name.endswith("Adapter")
    if attaches or name in ("Retry", "Limit", "Rate", "Debounce", "Later"):
        parts.append(f"```py\n{signature(f'{module}.{name}', thing.__init__)}\n```")
    parts.append(prose(inspect.cleandoc(thing.__doc__ or "")))
    if inspect.isclass(thing) and not issubclass(thing, BaseException) and not attaches:
        parts.append("\n".join(members(thing)))
    return "\n\n".join(filter(None, parts))


def commands(group, context):
    for name, command in group.commands.items():
        inner = click.Context(command, context, name, terminal_width=110, max_content_width=110)
        if isinstance(command, click.Group):
            yield from commands(command, inner)
            continue
        usage = " ".join([inner.command_path, *command.collect_usage_pieces(inner)])
        own = [each for each in command.params if each.name not in ("modules", "url", "backend")]
        options = "\n".join(
            f"- `{record[0]}`: {_RANGE.sub('', record[1])}"
            for each in own
            if isinstance(each, click.Option) and (record := each.get_help_record(inner))
        )
        yield "\n\n".join(filter(None, [f"### {inner.command_path}", f"`{usage}`", command.help, options]))


def rendered():
    parts = [
        "# Reference",
        "This page is written from the docstrings. [Jobs](api.md) and the guides explain how the parts fit together.",
    ]
    for module, names in MODULES.items():
        public = names or sorted(import_module(module).__all__, key=lambda name: (name[0].isupper(), name.lower()))
        parts += [f"## {module}", *(entry(module, name) for name in public)]
    parts += [
        "## Commands",
        "Every command also takes [`-A`, `--url` and `--backend`](cli.md#finding-your-application).",
    ]
    return "\n\n".join([*parts, *commands(main, click.Context(main, info_name="unijob"))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(rendered())
