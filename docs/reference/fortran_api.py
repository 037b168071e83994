"""Reads what `use lockstep` gives from the module's source."""

from __future__ import annotations

import re
import textwrap
from pathlib import Path

from entries import Entry, Page

COMMENT = r"(?P<comment>(?:^ *!>.*\n)*)"
PROCEDURE = re.compile(
    rf"{COMMENT}^ *(?:pure )?(?P<type>\w+(?:\(\w+\))? )?(?P<kind>subroutine|function) "
    r"(?P<name>\w+)\((?P<arguments>.*?)\)(?: *result\((?P<result>\w+)\))?.*\n"
    r"(?P<body>(?s:.*?))^ *end (?P=kind)",
    re.M,
)
TYPE = re.compile(
    rf"{COMMENT}^  (?P<head>type(?:, \S+)? :: (?P<name>\w+))\n(?P<body>(?s:.*?))^  end type", re.M
)
INTERFACE = re.compile(
    rf"{COMMENT}^  interface (?P<name>\w+)\n(?P<body>(?s:.*?))^  end interface", re.M
)


def comment_of(found: re.Match[str]) -> str:
    return re.sub(r"(?m)^ *!> ?", "", found["comment"]).strip()


def names_in(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def wrapped(statement: str) -> str:
    return " &\n".join(textwrap.wrap(statement, 88, subsequent_indent="      "))


def declaration_of(procedure: re.Match[str], name: str) -> str:
    """How a program calls it, followed by the types of the arguments and of the result."""
    arguments = names_in(procedure["arguments"])[1 if "%" in name else 0 :]
    is_function = procedure["kind"] == "function"
    lines = [f"{'answer =' if is_function else 'call'} {name}({', '.join(arguments)})"]
    shown = {argument: argument for argument in arguments}
    shown[procedure["result"] or procedure["name"]] = "answer"
    for kind, entities in re.findall(r"(?m)^ *(\w.*?) :: ([^!\n]*)", procedure["body"]):
        parts = re.findall(r"(\w+)(\((?:[^()]|\([^()]*\))*\))?", entities)
        if kept := [shown[entity] + shape for entity, shape in parts if entity in shown]:
            lines.append(f"  {kind} :: {', '.join(kept)}")
    if procedure["type"]:
        lines.append(f"  {procedure['type']}:: answer")
    return "\n".join(map(wrapped, lines))


class Module:
    def __init__(self, folder: Path) -> None:
        def expand(name: str) -> str:
            text = "" if name == "c_api.f90" else (folder / name).read_text()
            return re.sub(r'(?m)^ *include "(.*)"', lambda found: expand(found[1]), text)

        self.text = re.sub(r" *&\n *", " ", expand("lockstep.f90"))
        self.procedures = {found["name"]: found for found in PROCEDURE.finditer(self.text)}
        self.types = {found["name"]: found for found in TYPE.finditer(self.text)}
        self.interfaces = {found["name"]: found for found in INTERFACE.finditer(self.text)}

    def part(self, name: str) -> str:
        found = re.search(rf"(?ms)^module {name}$.*?^end module", self.text)
        return found[0] if found else ""

    def public_names(self) -> list[str]:
        names = []
        for part, only in re.findall(r"use (\w+)(?:, only: (.*))?", self.part("lockstep")):
            names += names_in(only or " ".join(re.findall(r"public :: (.*)", self.part(part))))
        return names

    def procedure(self, name: str) -> Entry:
        found = self.procedures[name]
        if not re.search(r"(?m)^ *import$", found["body"]):
            return Entry(name, declaration_of(found, name), comment_of(found))
        # It is an abstract interface, for a procedure that the program writes.
        source = textwrap.dedent(found[0].removeprefix(found["comment"]))
        return Entry(name, source.replace("  import\n", ""), comment_of(found), is_call=False)

    def generic(self, name: str) -> Entry:
        interface = self.interfaces[name]
        listed = names_in(" ".join(re.findall(r"module procedure (.*)", interface["body"])))
        specifics = [*PROCEDURE.finditer(interface["body"]), *(self.procedures[n] for n in listed)]
        forms = [declaration_of(specific, name) for specific in specifics]
        return Entry(name, "\n\n".join(forms), comment_of(interface))

    def page_of_type(self, name: str) -> Page:
        found = self.types[name]
        components, _, bindings = found["body"].partition("  contains\n")
        components = "" if components.split()[0] == "private" else components
        components = re.sub(r"(?m)(^ *!>.*\n)*^.*, private ::.*\n", "", components)
        head = found["head"]
        layout = textwrap.dedent(f"  {head}\n{re.sub('![<>]', '!', components)}  end type")
        page = Page(name, f"{comment_of(found)}\n\n\\code{{.unparsed}}\n{layout}\n\\endcode")
        page.comment = page.comment if comment_of(found) else ""
        for binding, specifics in re.findall(r"(?:procedure|generic) :: (\w+) => (.*)", bindings):
            for procedure in (self.procedures[each] for each in names_in(specifics)):
                call = f"{names_in(procedure['arguments'])[0]}%{binding}"
                page.entries.append(
                    Entry(call, declaration_of(procedure, call), comment_of(procedure))
                )
        page.entries.sort(key=lambda entry: not entry.name.endswith("%create"))
        return page


def constants(headers: Path, hidden: list[str]) -> Page:
    """c_api.awk gives Fortran the enumerations of the C headers."""
    page = Page("Constants", "Each is a default integer.")
    for header in sorted(headers.glob("*.h")):
        pattern = r"/\*\* ([^/]*?)\s*\*/\ntypedef int (\w+);\nenum \{(.*?)\};"
        for comment, kind, body in re.findall(pattern, header.read_text(), re.S):
            names = [name.lower() for name in re.findall(r"LOCKSTEP_\w+", body)]
            if names[0] not in hidden:
                title, text = kind.removeprefix("lockstep_"), comment.replace("\n * ", "")
                page.entries.append(Entry(title, "\n".join(names), text, is_call=False))
    return page


def read(source: Path) -> Page:
    module = Module(source / "lib/bindings/fortran")
    rules = re.findall(r"(?m)^! - .*(?:\n!.*)*", module.text)[0]
    page = Page("Fortran", "All of this comes from `use lockstep`.\n\n" + rules.replace("! ", ""))
    for name in module.public_names():
        if name in module.types:
            page.children.append(module.page_of_type(name))
        if name in module.interfaces:
            page.entries.append(module.generic(name))
        elif name not in module.types:
            page.entries.append(module.procedure(name))
    page.children.sort(key=lambda child: child.title)
    hidden = names_in(re.findall(r"private :: (.*)", module.part("lockstep"))[0])
    page.children.append(constants(source / "include/lockstep/c", hidden))
    return page
