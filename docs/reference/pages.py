"""Usage: pages.py SOURCE_TREE OUTPUT. Writes the Fortran and Python APIs as pages for Doxygen.

Doxygen's own parsers would show the modules and procedures behind `use lockstep`, and the private
files behind `import lockstep`. These pages have the public names, as a program spells them.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

import facts
import fortran_api
import python_api
from entries import Entry, Page


def escaped(text: str) -> str:
    """To Doxygen a percent sign means something, except in code and between quotes."""
    return re.sub(r'(`[^`]*`|"[^"]*"|\n    .*)|%', lambda found: found[1] or r"\%", text)


def render_entry(entry: Entry, anchor: str, problems: list[str]) -> str:
    text, table = facts.split(entry.comment)
    if not text:
        problems.append(f"{entry.name} is not documented")
    elif entry.is_call and not table:
        problems.append(f"the comment of {entry.name} must end as docs/reference/index.md says")
    return (
        f"\\section {anchor} {escaped(entry.name)}\n"
        f"\\code{{.unparsed}}\n{entry.declaration}\n\\endcode\n\n{escaped(text)}\n\n{table}\n"
    )


def render(page: Page, name: str, problems: list[str]) -> str:
    if not page.comment:
        problems.append(f"{page.title} is not documented")
    parts = [f"\\page {name} {page.title}\n\\tableofcontents\n\n{escaped(page.comment)}\n"]
    children = {f"{name}_{child.title.split('.')[-1]}": child for child in page.children}
    parts += [f"- \\subpage {child}" for child in children]
    for number, entry in enumerate(page.entries):
        anchor = f"{name}_entry_{re.split(r'[.%]', entry.name)[-1]}"
        if any(earlier.name == entry.name for earlier in page.entries[:number]):
            anchor += f"_{number}"
        parts.append("\n" + render_entry(entry, anchor, problems))
    # Doxygen drops a star from the start of each line, which must not be that of `**options`.
    comment = "/**\n" + re.sub(r"(?m)^", " * ", "\n".join(parts)) + "\n */\n"
    return comment + "".join(render(child, key, problems) for key, child in children.items())


def main(source: Path, output: Path) -> None:
    problems: list[str] = []
    package = source / "lib/bindings/python"
    pages = {
        "fortran": fortran_api.read(source),
        "python": python_api.read(package, "lockstep"),
        "pytorch": python_api.read(package, "lockstep.torch"),
    }
    text = "\n".join(render(page, name, problems) for name, page in pages.items())
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))
    output.write_text(text)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
