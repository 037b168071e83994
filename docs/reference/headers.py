"""Doxygen's input filter for a C or C++ header. It keeps the line numbers, for warnings."""

from __future__ import annotations

import re
import sys
from pathlib import Path

import facts


def with_table(comment: re.Match[str]) -> str:
    text, table = facts.split(re.sub(r"(?m)^ *(///|/\*\*|\*(?!/)) ?|\*/$", "", comment[0]))
    if not table:
        return comment[0]
    padding = "\n" * (comment[0].count("\n") - text.count("\n"))
    return f"/** {text} \\details {table} */{padding}"


def one_field_each(fields: re.Match[str]) -> str:
    """Doxygen would give the comment of `int a, b;` to only one of the two."""
    kind, names, comment = fields[1], fields[2].split(", "), fields[3] or fields[4]
    return " ".join(f"{kind}{name}; /**< {comment} */" for name in names)


def filter_cpp(text: str) -> str:
    text = re.sub(r"(?m)^ *///(?!<).*(\n *///(?!<).*)*", with_table, text)
    text = re.sub(r"(?m)^.*(= delete|&&\) noexcept = default);$", "", text)
    text = re.sub(r"inline constexpr DType f16[^;]*;", lambda m: "\n" * m[0].count("\n"), text)
    return text.replace(" protected:", " private:").replace("private detail::ModuleTensors, ", "")


def filter_c(text: str, path: Path) -> str:
    text = re.sub(r"(?ms)^/\*\* .*?\*/", with_table, text)
    text = re.sub(r'(?m)^(extern "C" \{|\}(?=\n#endif))$', "", text)
    # An enumeration crosses the ABI as an int, and reads best under that type's name.
    text = re.sub(r"typedef int (\w+);\nenum \{", r"enum \1\n{", text)
    # A struct's typedef would be a second entry for it.
    text = re.sub(r"(?s)typedef (struct (\w+) \{.*?\n\}) \2;", r"\1;", text)
    group = (
        r"\addtogroup c"
        if path.name == "lockstep.h"
        else rf"\defgroup c_{path.stem} {path.name} \ilinebr \ingroup c"
    )
    summary, _, rest = text[len("/*") :].partition("*/")
    return rf"/** {group} \ilinebr {summary} @{{ */{rest}/** @}} */"


def main(path: Path) -> None:
    text = path.read_text().replace("LOCKSTEP_API", "").replace("[[nodiscard]] ", "")
    text = re.sub(
        r"(?m)^(  [\w: ]+? )(\*?\w+(?:, \*?\w+)+); +(?:/\*\*< (.*) \*/|///< (.*))$",
        one_field_each,
        text,
    )
    text = filter_c(text, path) if path.suffix == ".h" else filter_cpp(text)
    print(re.sub(r"(?m)^#.*", "", text))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
