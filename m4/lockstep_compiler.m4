# LOCKSTEP_FIND_COMPILERS
# Left to Autoconf and libtool, a missing compiler ends as a failure of some later check.
AC_DEFUN([LOCKSTEP_FIND_COMPILERS], [
  _LOCKSTEP_FIND_COMPILER([CXX], [C++], [g++ c++ CC clang++], [g++])
  _LOCKSTEP_FIND_COMPILER([CC], [C], [gcc cc clang], [gcc])
])

# _LOCKSTEP_FIND_COMPILER(VARIABLE, LANGUAGE, USUAL-NAMES, DEBIAN-PACKAGE)
AC_DEFUN([_LOCKSTEP_FIND_COMPILER], [
  lockstep_found=no
  for lockstep_name in ${$1:-$3 ${host_alias:+$host_alias-$4}}; do
    command -v "$lockstep_name" >/dev/null 2>&1 && lockstep_found=yes
  done
  AS_IF([test $lockstep_found = no],
    [AC_MSG_ERROR([no $2 compiler was found (tried ${$1:-$3}): install $4, load a compiler's module, or set $1])])
])

# LOCKSTEP_COMPILER_FLAGS
# Substitutes CXX_STANDARD, WARNING_FLAGS, NVCC_WARNING_FLAGS, SANITIZERS, SANITIZER_FLAGS,
# CLANG_FLAGS, CLANG_LIBRARY_FLAGS, FUZZER_FLAGS and FUZZER_LIBS.
AC_DEFUN([LOCKSTEP_COMPILER_FLAGS], [
  AC_SUBST([CXX_STANDARD], [-std=c++20])
  AC_MSG_CHECKING([whether $CXX compiles C++20])
  LOCKSTEP_TRY_LINK([], [], [#include <bit>
#include <span>], [return std::span<int>().size() + std::bit_cast<int>(0.0F);],
    [AC_MSG_RESULT([yes])],
    [AC_MSG_ERROR([Lockstep needs C++20: install g++ 12 or clang 16, or later, and set CXX])])

  AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat warnings as errors])])
  AC_SUBST([WARNING_FLAGS], ["-Wall -Wextra"])
  AC_SUBST([NVCC_WARNING_FLAGS], [--compiler-options=-Wall])
  # clang warns of each `omp simd` loop that it leaves scalar, as all are under a sanitizer, and of a
  # deprecated call inside the std::stable_sort of libstdc++ 12. When libtool links a shared library,
  # it warns of -pthread beside -nostdlib.
  LOCKSTEP_TRY_LINK([], [], [], [return __clang__;],
    [AC_SUBST([CLANG_FLAGS], ["-Wno-pass-failed -Wno-deprecated-declarations"])
     AC_SUBST([CLANG_LIBRARY_FLAGS], [-Wc,-Qunused-arguments])])
  AS_IF([test "$enable_werror" = yes], [
    WARNING_FLAGS="$WARNING_FLAGS -Werror"
    NVCC_WARNING_FLAGS="$NVCC_WARNING_FLAGS,-Werror --Werror=all-warnings"
  ])

  AC_ARG_ENABLE([sanitizers],
    [AS_HELP_STRING([--enable-sanitizers=LIST],
      [build with sanitizers, such as address,undefined or thread])],
    [], [enable_sanitizers=no])
  AS_IF([test "$enable_sanitizers" = yes], [enable_sanitizers=address,undefined])
  AS_IF([test "$enable_sanitizers" != no], [
    SANITIZER_FLAGS="-fsanitize=$enable_sanitizers -fno-sanitize-recover=all -fno-omit-frame-pointer"
    LOCKSTEP_TRY_LINK([$SANITIZER_FLAGS], [], [], [], [],
      [AC_MSG_ERROR([$CXX cannot link with -fsanitize=$enable_sanitizers])])
  ])
  AC_SUBST([SANITIZER_FLAGS])
  AC_SUBST([SANITIZERS], [$enable_sanitizers])
  _LOCKSTEP_FUZZING
])

# Only the code that reads files and settings is instrumented, so that the same build is still quick
# enough for the whole suite.
AC_DEFUN([_LOCKSTEP_FUZZING], [
  AC_ARG_ENABLE([fuzzing],
    [AS_HELP_STRING([--enable-fuzzing], [prepare for `make fuzz', which needs clang])])
  AS_IF([test "$enable_fuzzing" = yes], [
    SANITIZER_FLAGS="$SANITIZER_FLAGS -fsanitize=fuzzer-no-link"
    FUZZER_FLAGS='-fsanitize-coverage-allowlist=$(srcdir)/tests/support/fuzzed-sources.txt'
    FUZZER_LIBS=`$CXX -print-file-name=libclang_rt.fuzzer-$host_cpu.a`
    AS_IF([test ! -f "$FUZZER_LIBS"],
      [LOCKSTEP_MISSING([libFuzzer], [clang-19 and libclang-rt-19-dev], [drop --enable-fuzzing])])
  ])
  AC_SUBST([FUZZER_FLAGS])
  AC_SUBST([FUZZER_LIBS])
])
