# LOCKSTEP_PROGRAMS
# Sets the conditional HAVE_PROGRAMS, and finds what only the commands, examples and tests need.
AC_DEFUN([LOCKSTEP_PROGRAMS], [
  AC_ARG_ENABLE([programs],
    [AS_HELP_STRING([--disable-programs],
      [build the library alone: no commands, examples or tests, and none of their dependencies])],
    [], [enable_programs=yes])
  AS_CASE([$enable_programs], [yes | no], [], [AC_MSG_ERROR([--enable-programs takes no value])])

  AS_IF([test $enable_programs = yes], [
    missing_for_library=$lockstep_missing
    LOCKSTEP_PACKAGE([CLI11], [CLI11], [libcli11-dev], [], [#include <CLI/Version.hpp>])
    LOCKSTEP_PACKAGE([ZLIB], [zlib], [zlib1g-dev], [-lz], [#include <zlib.h>], [return !zlibVersion();])
    LOCKSTEP_CBLAS
    AS_IF([test "$lockstep_missing" != "$missing_for_library"], [lockstep_missing="$lockstep_missing
  (--disable-programs builds the library alone, which needs no CLI11, zlib or BLAS)"])
  ])
  AM_CONDITIONAL([HAVE_OPENBLAS], [test "$have_openblas" = yes])
  LOCKSTEP_CUBLAS
  LOCKSTEP_TORCH
  LOCKSTEP_TEST_TOOLS
  AM_CONDITIONAL([HAVE_PROGRAMS], [test $enable_programs = yes])
])
