"""lockstep_array keeps an address, so the compiler must refuse what has only a temporary one."""

import re
import shlex
import shutil

import pytest

from support import launch

DECLARATIONS = """subroutine solver(given, view, sized)
use iso_c_binding
use lockstep
implicit none
type :: grid
  real, allocatable :: cells(:, :)
end type
real, intent(in), target :: given(:), sized(*)
real(8), pointer, intent(in) :: view(:, :)
type(grid), target :: mesh
complex(8), target :: waves(4)
integer(c_int8_t), target :: flag
logical, target :: switch
real, parameter :: constant(2) = 1
type(lockstep_array) :: array
"""
VARIABLES = ["given", "sized(:3)", "view", "view(:, 2)", "mesh%cells", "waves", "flag", "switch"]
EXPRESSIONS = [
    "real(view)",
    "transpose(view)",
    "given + 1",
    "(given)",
    "given([2, 1])",
    "[1.0, 2.0]",
    "constant",
    "size(given)",
]


def test_variables_compile_and_expressions_do_not(run, tmp_path):
    modules = launch.PROGRAMS / "lib/bindings/fortran"
    if not (modules / "lockstep.mod").exists():
        pytest.skip("needs a build tree with Fortran")
    makefile = (launch.PROGRAMS / "Makefile").read_text()
    words = [re.search(rf"(?m)^{name} =(.*)", makefile)[1] for name in ("FC", "MPI_FCFLAGS")]
    compiler, *flags = shlex.split(" ".join(words))

    def compiles(*arguments):
        lines = "".join(f"array = lockstep_array({each})\n" for each in arguments)
        (tmp_path / "solver.f90").write_text(f"{DECLARATIONS}{lines}end subroutine\n")
        command = [shutil.which(compiler), *flags, "-c", f"-I{modules}", "solver.f90"]
        return run(*command, cwd=tmp_path, status=None).returncode == 0

    assert compiles(*VARIABLES, "array")
    assert not [each for each in EXPRESSIONS if compiles(each)]
