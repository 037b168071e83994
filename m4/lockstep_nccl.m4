# LOCKSTEP_NCCL
# Sets the conditional HAVE_NCCL, and substitutes NCCL_CPPFLAGS and NCCL_LIBS.
AC_DEFUN([LOCKSTEP_NCCL], [
  AC_REQUIRE([LOCKSTEP_CUDA])
  AC_ARG_WITH([nccl],
    [AS_HELP_STRING([--with-nccl@<:@=DIR@:>@], [NCCL's prefix @<:@used if found@:>@])],
    [], [with_nccl=auto])
  AS_CASE([$with_nccl], [yes | no | auto], [],
    [LOCKSTEP_FOLDER([--with-nccl], [with_nccl], [include/nccl.h])])

  have_nccl=no nccl_summary=no
  AS_IF([test "$with_nccl" != no && test $have_cuda = yes], [
    AC_MSG_CHECKING([for NCCL])
    NCCL_LIBS=-lnccl
    AS_CASE([$with_nccl], [yes | auto], [], [
      LOCKSTEP_LIBRARY_FOLDER([$with_nccl], [libnccl.so*])
      NCCL_CPPFLAGS=-I$with_nccl/include
      LOCKSTEP_SYSTEM_INCLUDES([NCCL_CPPFLAGS])
      # NVIDIA's Python wheels have the versioned file alone.
      test -e "$lockstep_libdir/libnccl.so" || NCCL_LIBS=-l:libnccl.so.2
      NCCL_LIBS="$lockstep_ldflags $NCCL_LIBS"
    ])
    LOCKSTEP_TRY_LINK([$NCCL_CPPFLAGS $CUDA_CPPFLAGS], [$NCCL_LIBS $CUDA_LIBS], [#include <nccl.h>],
      [return ncclMemFree(nullptr);],
      [have_nccl=yes nccl_summary=$NCCL_LIBS],
      [nccl_summary="no, so GPUs talk through MPI (install libnccl-dev, or pass --with-nccl=DIR)"])
    AC_MSG_RESULT([$have_nccl])
  ])
  AS_IF([test $have_nccl = no], [
    NCCL_CPPFLAGS= NCCL_LIBS=
    AS_CASE([$with_nccl/$have_cuda], [no/yes | no/no | auto/yes | auto/no], [],
      [*/no], [LOCKSTEP_MISSING([CUDA, for NCCL], [NVIDIA's cuda-toolkit], [drop --with-nccl])],
      [LOCKSTEP_MISSING([NCCL 2.19 or later], [NVIDIA's libnccl-dev], [pass --with-nccl=DIR])])
  ])
  AC_SUBST([NCCL_CPPFLAGS])
  AC_SUBST([NCCL_LIBS])
  AM_CONDITIONAL([HAVE_NCCL], [test $have_nccl = yes])
])
