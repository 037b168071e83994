"""Hatchling's hook for `pip install`: builds liblockstep, and puts it inside the package.

It reads these variables, beside those that configure and make read:

    CONFIGURE_ARGS   options of configure, quoted as for a shell
    CONFIGURED_TREE  a folder where configure has been run, to use in place of a new build
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.sdist import SdistBuilder

LIBRARY_ALONE = ("--disable-programs", "--disable-fortran", "--disable-static")
BYTES_PER_COMPILER = 2 << 30
#: A cluster's login node has many cores, and many users.
MOST_COMPILERS = 16


def fail(message: str) -> NoReturn:
    """Ends the build with no traceback, so that the message is the last thing that pip shows."""
    sys.exit(f"lockstep: {message}")


def run(folder: Path, *command: str) -> None:
    # Without -g, which configure would add, the library is a fraction of the size.
    environment = {"CXXFLAGS": "-O2", **os.environ}
    if subprocess.run(command, cwd=folder, env=environment, check=False).returncode != 0:
        fail(f"`{shlex.join(command)}` failed, as it says above. Its files are in {folder}")


def configure_options() -> list[str]:
    try:
        return [*LIBRARY_ALONE, *shlex.split(os.environ.get("CONFIGURE_ARGS", ""))]
    except ValueError as error:
        fail(f"CONFIGURE_ARGS must be quoted as for a shell: {error}")


def job_options() -> list[str]:
    if re.search(r"(^|\s)(-[a-zA-Z]*j|--jobs)", os.environ.get("MAKEFLAGS", "")):
        return []
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = min(len(os.sched_getaffinity(0)), memory // BYTES_PER_COMPILER, MOST_COMPILERS)
    return [f"-j{max(jobs, 1)}"]


def needs_autogen(source: Path) -> bool:
    """A clone's configure may be older than its last pull."""
    return (source / ".git").exists() or not (source / "configure").exists()


def configure_copy(source: Path) -> Path:
    """Configures a copy, since the source may be read-only, configured, or have any name."""
    options = configure_options()
    temporary = os.path.realpath(tempfile.gettempdir())
    if re.search(r"""[][\s"#$&'()*,:;<>?\\`|]""", temporary):
        fail(
            f"libtool cannot build in {temporary}: set TMPDIR to a path without spaces, commas, "
            "colons or characters that are special to the shell"
        )
    tree = Path(tempfile.mkdtemp(prefix="lockstep-build-", dir=temporary))
    for file in SdistBuilder(str(source)).recurse_included_files():
        copy = tree / file.distribution_path
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file.path, copy)
    if needs_autogen(source):
        run(tree, "sh", "autogen.sh")
    run(tree, "sh", "./configure", *options)
    return tree


class BuildHook(BuildHookInterface):  # type: ignore[misc]
    _scratch: Path | None = None

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source = Path(self.root)
        if self.target_name == "sdist":
            if needs_autogen(source):
                run(source, "sh", "autogen.sh")
            return
        if version == "editable":
            fail("there is no editable install. Build with make, and set PYTHONPATH=build/python")
        tree = self._configured_tree(source)
        run(tree, "make", *job_options(), "wheel-files")
        for path in (tree / "wheel-files").iterdir():
            build_data["force_include"][str(path)] = f"lockstep/{path.name}"
        # ctypes loads the library, so it serves any Python. It needs this site's MPI and HDF5, so
        # it is not a manylinux wheel.
        platform = re.sub(r"[-.]", "_", sysconfig.get_platform())
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        """Only a build that succeeds gets here. One that fails leaves its config.log to be read."""
        if self._scratch:
            shutil.rmtree(self._scratch)

    def _configured_tree(self, source: Path) -> Path:
        if not shutil.which("make"):
            fail("make is missing: install GNU make (Debian's package is make)")
        if given := os.environ.get("CONFIGURED_TREE"):
            if os.environ.get("CONFIGURE_ARGS"):
                fail("CONFIGURED_TREE is configured already, so CONFIGURE_ARGS cannot apply")
            if not (source / given / "config.status").exists():
                fail(f"CONFIGURED_TREE: configure has not been run in {source / given}")
            return source / given
        self._scratch = configure_copy(source)
        return self._scratch
