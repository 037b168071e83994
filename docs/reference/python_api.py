"""Reads a package's `__all__` from its source, since importing it takes a built library."""

from __future__ import annotations

import ast
import functools
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from entries import Entry, Page

#: Public calls return these, though no package exports their names.
RETURNED = {"lockstep.torch": {"Loader": "sampler.py", "Reader": "snapshots.py"}}


@dataclass
class Definition:
    path: Path
    node: ast.ClassDef | ast.FunctionDef


@functools.cache
def parse(path: Path) -> ast.Module:
    return ast.parse(path.read_text())


def find(path: Path, name: str) -> Definition | None:
    """Follows relative imports to what `name` means in a file. None for another package's."""
    first, _, rest = name.partition(".")
    for node in parse(path).body:
        if isinstance(node, (ast.ClassDef, ast.FunctionDef)) and node.name == name:
            return Definition(path, node)
        if isinstance(node, ast.ImportFrom) and node.level > 0:
            for alias in node.names:
                if (alias.asname or alias.name) == first:
                    file = path.parents[node.level - 1] / f"{node.module or alias.name}.py"
                    return find(file, rest or alias.name)
    return None


def lineage(definition: Definition) -> list[Definition]:
    assert isinstance(definition.node, ast.ClassDef)
    bases = (find(definition.path, ast.unparse(base)) for base in definition.node.bases)
    return [definition, *(each for base in bases if base for each in lineage(base))]


def comment_of(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> str:
    """A paragraph after "::" is code, which Markdown wants indented."""
    return re.sub(
        r"(?s)::\n\n(.*?)(?=\n\n[A-Z]|$)",
        lambda found: ":\n\n" + textwrap.indent(textwrap.dedent(found[1]), "    "),
        ast.get_docstring(node) or "",
    )


def entry_of(function: ast.FunctionDef, name: str) -> Entry:
    decorators = [ast.unparse(each) for each in function.decorator_list]
    arguments = re.sub(r"^self(, )?", "", ast.unparse(function.args))
    arguments = re.sub(r"(: [^=]*?)=", r"\1 = ", arguments)
    result = ast.unparse(function.returns or ast.Constant(None))
    if "property" in decorators:
        declaration = f"{name}: {result}"
    elif "contextlib.contextmanager" in decorators:
        declaration = f"with {name}({arguments}):"
    else:
        declaration = f"{name}({arguments})" + ("" if result == "None" else f" -> {result}")
    if len(declaration) > 88:
        declaration = re.sub(r"(?:(?<=,) |(?<=\w\())(?=\*|\w+:)", "\n    ", declaration)
    return Entry(name, declaration, comment_of(function))


def attributes_of(definition: Definition) -> dict[str, str]:
    """A dataclass's fields, and the public attributes that a class sets, with their comments."""
    lines = definition.path.read_text().splitlines()
    found: dict[str, str] = {}
    for node in ast.walk(definition.node):
        if not isinstance(node, (ast.Assign, ast.AnnAssign)):
            continue
        target = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
        is_field = node in definition.node.body and isinstance(node, ast.AnnAssign)
        if not re.fullmatch(r"[a-z]\w*" if is_field else r"self\.[a-z]\w*", target):
            continue
        name = target.removeprefix("self.")
        before, line = lines[node.lineno - 2].strip(), lines[node.lineno - 1]
        comment = before[2:] if before.startswith("#:") else line.partition("#:")[2]
        text = ast.unparse(node) if is_field else name
        found.setdefault(name, text + (f"  #{comment}" if comment else ""))
    return found


def page_of_class(definition: Definition, package: str, *, is_exported: bool) -> Page:
    name, ancestors = definition.node.name, lineage(definition)
    page = Page(f"{package}.{name}", comment_of(definition.node))
    is_error = any(each.node.name == "Error" for each in ancestors)
    attributes = {k: v for each in reversed(ancestors) for k, v in attributes_of(each).items()}
    if attributes and page.comment:
        label = "Fields, in order" if definition.node.decorator_list else "Attributes"
        listed = "\n".join(attributes.values())
        page.comment += f"\n\n{label}:\n\\code{{.unparsed}}\n{listed}\n\\endcode"
    methods: dict[str, ast.FunctionDef] = {}
    for each in ancestors:
        for node in each.node.body:
            if isinstance(node, ast.FunctionDef):
                methods.setdefault(node.name, node)
    if "__init__" in methods and is_exported and not is_error:
        page.entries.append(entry_of(methods["__init__"], name))
    for method, node in methods.items():
        if not method.startswith("_"):
            page.entries.append(entry_of(node, f"{name}.{method}"))
    return page


def read(root: Path, package: str) -> Page:
    path = root.joinpath(*package.split("."), "__init__.py")
    page = Page(f"Python: {package}", comment_of(parse(path)))
    (exported,) = (
        ast.literal_eval(node.value)
        for node in parse(path).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    )
    files = dict.fromkeys(exported, path.name) | RETURNED.get(package, {})
    for name, file in sorted(files.items()):
        definition = find(path.with_name(file), name)
        assert definition, f"{package} exports {name}, which it does not define"
        if isinstance(definition.node, ast.ClassDef):
            page.children.append(page_of_class(definition, package, is_exported=name in exported))
        else:
            page.entries.append(entry_of(definition.node, f"{package}.{name}"))
    return page
