AC_PREREQ([2.69])
AC_INIT([Lockstep], [0.1.0], [], [lockstep])
AC_CONFIG_SRCDIR([include/lockstep/lockstep.hpp])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIRS([m4])
AM_INIT_AUTOMAKE([1.15 foreign subdir-objects nostdinc tar-ustar -Wall -Wno-portability])
AM_SILENT_RULES([yes])

# libtool's current:revision:age, which gives the soname. It follows the ABI, not the release.
AC_SUBST([ABI_VERSION], [1:0:1])

for folder in "$prefix" "$exec_prefix"; do
  LOCKSTEP_PLAIN_PATH([--prefix], [$folder], [Install elsewhere, and then move the tree there.])
done

LOCKSTEP_FIND_COMPILERS
AC_PROG_CC
# Autoconf 2.72 would add -std=gnu++11 to a compiler whose default is C++20.
ac_cv_prog_cxx_cxx11=
AC_PROG_CXX
LOCKSTEP_PROG_FC
LT_INIT
AM_CONDITIONAL([HAVE_SHARED], [test "$enable_shared" = yes])
# libtool misreads gfortran's link line, and keeps a bare -l from it.
postdeps_FC=
# From a link line with "-L DIR", as conda's GCC has, libtool 2.4.7 keeps a bare -L. That would take
# the next library or object for its folder. The compiler passes DIR by itself.
postdeps_CXX=$(printf '%s\n' $postdeps_CXX | grep -vx -e -L | tr '\n' ' ')
PKG_PROG_PKG_CONFIG
AC_LANG([C++])

LOCKSTEP_COMPILER_FLAGS

# The library's dependencies
LOCKSTEP_MPI
LOCKSTEP_HDF5
LOCKSTEP_LZF
LOCKSTEP_PACKAGE([FMT], [fmt], [libfmt-dev], [-lfmt],
  [#include <fmt/format.h>], [return fmt::format("{}", 1).empty();])
LOCKSTEP_PACKAGE([XXHASH], [libxxhash], [libxxhash-dev], [-lxxhash],
  [#include <xxhash.h>], [return XXH3_64bits("", 0) == 0;])
LOCKSTEP_PACKAGE([JSON], [nlohmann_json], [nlohmann-json3-dev], [],
  [#include <nlohmann/json_fwd.hpp>])
AC_SEARCH_LIBS([shm_open], [rt])
AC_SEARCH_LIBS([dlopen], [dl])
LOCKSTEP_CUDA
LOCKSTEP_NCCL
LOCKSTEP_FORTRAN

LOCKSTEP_PROGRAMS
LOCKSTEP_REQUIRE_ALL

AC_CONFIG_FILES([Makefile])
AC_OUTPUT

cat <<SUMMARY

$PACKAGE_STRING
  prefix       $prefix
  libraries    shared: $enable_shared, static: $enable_static
  programs     $enable_programs
  C++          $CXX $CXXFLAGS
  sanitizers   $enable_sanitizers
  MPI          $MPI_LIBS
  launcher     $MPIEXEC
  HDF5         $hdf5_summary
  LZF          $lzf_summary
  CUDA         $cuda_summary
  NCCL         $nccl_summary
  cuBLAS       $cublas_summary
  Fortran      $fortran_summary
  libtorch     $torch_summary
  tests        $tests_summary

SUMMARY
