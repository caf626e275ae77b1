"""Writes api.md from the docstrings, as plain Markdown, so that a git host shows it too."""

import inspect
import re
import textwrap
from pathlib import Path

import mate_plugin
from mate_plugin import heads, reference

PAGE = Path(__file__).with_name("api.md")
OPENING = """<!-- `make api` writes this page from the docstrings. Edit those. -->

# API reference

T is the number of tasks, n of support images, q of queries, m of classes and d of features.
"""
FIRST = ["wrap_backbone", "MATEModel", "Task", "Episode", "load_adapter", "FewShotClassifier"]
NOT_BUILT_BY_USERS = {"MATEModel", "Episode", "FittedHead", "Head", "DataError", "Run", "Split"}
INTERNAL = {
    "beside",
    "classes",
    "is_trained",
    "named_modules",
    "output_sizes",
    "picked",
    "reset_parameters",
}


def signature(name, thing):
    parameters = inspect.signature(thing).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    line = re.sub("<.*?>", "…", f"{name}{inspect.Signature(bare)}")  # defaults with no spelling
    return f"```text\n{textwrap.fill(line, 88, subsequent_indent='    ')}\n```"


def section(match):
    """A docstring's section, as a list or as code."""
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Examples":
        return f"```pycon\n{body}\n```\n\n"
    items = re.sub(r"^(\S+):", r"- `\1`:", body, flags=re.MULTILINE).replace("\n    ", "\n  ")
    return f"**{title.replace('Args', 'Arguments')}**\n\n{items}\n\n"


def prose(thing):
    text = inspect.cleandoc(thing.__doc__) + "\n"
    return re.sub(r"^(\w+):\n((?: {4}.*\n|\n)+)", section, text, flags=re.MULTILINE).strip()


def entry(name, thing):
    yield f"### {name}"
    if name not in NOT_BUILT_BY_USERS:
        yield signature(name, thing)
    yield prose(thing)
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        is_method = inspect.isroutine(member)
        is_public = not key.startswith("_") and key not in INTERNAL
        if is_public and (is_method or isinstance(member, property)) and member.__doc__:
            yield f"#### {name}.{key}"
            if is_method:
                yield signature(key, getattr(thing, key))
            yield prose(member)


def page():
    parts = [OPENING.strip()]
    for module in (mate_plugin, heads, reference):
        names = [n for n in module.__all__ if not inspect.ismodule(getattr(module, n))]
        names = [n for n in FIRST if n in names] + [n for n in names if n not in FIRST]
        parts += [f"## `{module.__name__}`", ", ".join(f"[{n}](#{n.lower()})" for n in names)]
        parts += [part for name in names for part in entry(name, getattr(module, name))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
