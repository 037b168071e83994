"""Compiles the code blocks of README.md and docs/, and checks their links.

A block with a main program is compiled as it stands. Any other becomes the body of a function that
sees the names in docs/context.* here, and those that a comment before its fence declares:

    <!-- given: float* bias; void forward(const ls::Grain&); -->

A block that a tutorial saves as a file is compiled by tests/install/test_tutorials.py instead.
"""

import ast
import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import launch

TOP = launch.SCRIPTS
CONTEXT = Path(__file__).parent / "docs"
FENCE = re.compile(
    r"(?:<!-- (?:given:(?P<given>(?:(?!-->).)*)|file: (?P<file>\S+) )-->\s*?\n)?"
    r"^(?P<indent> *)```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```",
    re.S | re.M,
)
CHECKED = {"cpp", "c", "fortran", "python", "sh"}
NOT_CODE = {"text", "json", "cmake", "make", "tcl"}
pytestmark = pytest.mark.skipif(not (TOP / "docs").exists(), reason="needs the source tree")


@dataclass
class Block:
    page: str
    line: int
    language: str
    given: str
    code: str

    @property
    def is_program(self):
        return re.search(r"\bmain\(|^program ", self.code, re.M) is not None

    @property
    def uses_torch(self):
        return re.search(r"torch(::|\.h)|Torch", self.given + self.code) is not None

    @property
    def located(self):
        """Its code, whose errors then point at the page."""
        return f'# {self.line} "{self.page}"\n{self.code}'


def blocks_of(page, text):
    for match in FENCE.finditer(text):
        if match["file"] and match["language"] in ("cuda", "fortran"):
            continue
        code = re.sub(rf"(?m)^{match['indent']}", "", match["code"])
        line = text.count("\n", 0, match.start("code")) + 1
        yield Block(page, line, match["language"], match["given"] or "", code)


def pages():
    return [TOP / "README.md", *sorted([*TOP.glob("docs/*.md"), *TOP.glob("docs/tutorials/*.md")])]


def manual(language=None):
    found = [b for p in pages() for b in blocks_of(str(p.relative_to(TOP)), p.read_text())]
    return [block for block in found if language in (None, block.language)]


def configured(*names):
    """The words that configure has given these variables."""
    makefile = (launch.PROGRAMS / "Makefile").read_text()
    return [w for name in names for w in shlex.split(re.search(rf"(?m)^{name} =(.*)", makefile)[1])]


def c_family_unit(blocks, context):
    """One file for all fragments, since the headers take most of the time."""
    includes, functions = [f'#include "{CONTEXT / context}"'], []
    for number, block in enumerate(blocks):
        includes += re.findall(r"(?m)^#include .*", block.code)
        body = re.sub(r"(?m)^#include .*", "", block.located)
        if block.language == "cpp":
            functions.append(f"namespace n{number} {{ {block.given} auto f() {{\n{body}}} }}")
        else:
            functions.append(f"int f{number}(void) {{ {block.given} {{\n{body}}} }}")
    return "\n".join(includes + functions) + "\n"


def fortran_unit(blocks):
    """The BLOCK construct lets a fragment hide a name of the context."""
    return "".join(
        f"subroutine block_{number}\nuse context\nimplicit none\n{block.given}\n"
        f"block\n{block.located}end block\nend subroutine\n"
        for number, block in enumerate(blocks)
    )


@pytest.fixture
def compile_text(run, tmp_path):
    def check(name, text, compiler, *flags, status=0):
        (tmp_path / name).write_text(text)
        program, *words = configured(compiler)
        command = [shutil.which(program), *words, "-fsyntax-only", *flags, name]
        return run(*command, cwd=tmp_path, timeout=600, status=status)

    return check


@pytest.fixture
def compile_cpp(compile_text):
    def check(blocks, *flags, status=0):
        flags = ["-std=c++20", "-w", f"-I{TOP}/include", *configured("MPI_CPPFLAGS"), *flags]
        for block in (block for block in blocks if block.is_program):
            compile_text("program.cpp", block.located, "CXX", *flags)
        unit = c_family_unit([block for block in blocks if not block.is_program], "context.hpp")
        return compile_text("fragments.cpp", unit, "CXX", *flags, status=status)

    return check


def test_every_block_names_its_language():
    assert not [(b.page, b.line) for b in manual() if b.language not in CHECKED | NOT_CODE]


def test_a_mistake_is_reported_at_its_place(compile_cpp):
    page = "Text\n<!-- given: int n; -->\n```cpp\nn = team.rank();\nteam.rnak();\n```\n"
    errors = compile_cpp(list(blocks_of("page.md", page)), status=1).stderr
    assert re.findall(r"(\S+:\d+):\d+: error", errors) == ["page.md:5"]


def test_cpp(compile_cpp):
    blocks = [block for block in manual("cpp") if not block.uses_torch]
    assert blocks
    compile_cpp(blocks)


@pytest.mark.usefixtures("libtorch")
def test_libtorch(compile_cpp):
    blocks = [block for block in manual("cpp") if block.uses_torch]
    assert blocks
    # C++17, which the adapter promises, and in which compilers take designated initializers too.
    headers = ["-include", "torch/torch.h", "-include", "lockstep/torch.hpp"]
    compile_cpp(blocks, "-std=c++17", *headers, *configured("TORCH_CPPFLAGS", "CUDA_CPPFLAGS"))


def test_c(compile_text):
    blocks = manual("c")
    assert blocks
    flags = ["-std=c99", "-Werror=implicit", "-Werror=incompatible-pointer-types"]
    flags += [f"-I{TOP}/include", *configured("MPI_CPPFLAGS")]
    fragments = c_family_unit([block for block in blocks if not block.is_program], "context.h")
    for text in [fragments, *(block.located for block in blocks if block.is_program)]:
        compile_text("block.c", text, "CC", *flags)


@pytest.mark.usefixtures("fortran")
def test_fortran(compile_text):
    blocks = manual("fortran")
    assert blocks
    if not launch.find_program("fortran-openacc-test"):
        blocks = [block for block in blocks if "use openacc" not in block.code]
    flags = [f"-I{launch.PROGRAMS}/lib/bindings/fortran", *configured("MPI_FCFLAGS")]
    fragments = (CONTEXT / "context.f90").read_text()
    fragments += fortran_unit([block for block in blocks if not block.is_program])
    for text in [fragments, *(block.located for block in blocks if block.is_program)]:
        compile_text("block.f90", text, "FC", *flags)


def test_python_and_shell(run):
    for block in manual("python"):
        ast.parse("\n" * (block.line - 1) + block.code, block.page)
    assert manual("sh")
    for block in manual("sh"):
        run(shutil.which("bash"), "-n", "-c", block.code, f"{block.page}:{block.line}")


def test_the_readme_shows_the_minimal_example():
    assert (TOP / "examples/minimal.cpp").read_text() in (TOP / "README.md").read_text()


def anchors_of(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in pages():
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(TOP)}: {link}")
    assert not broken
