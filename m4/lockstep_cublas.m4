# LOCKSTEP_CUBLAS
# Sets the conditional HAVE_CUBLAS, and substitutes CUBLAS_LIBS. Only the network of lockstep-train
# uses it: the library never links cuBLAS.
AC_DEFUN([LOCKSTEP_CUBLAS], [
  AC_REQUIRE([LOCKSTEP_CUDA])
  AC_ARG_WITH([cublas],
    [AS_HELP_STRING([--without-cublas], [build lockstep-train for the CPU only @<:@used if found@:>@])],
    [], [with_cublas=auto])

  have_cublas=no cublas_summary=no CUBLAS_LIBS=
  AS_IF([test "$with_cublas" != no && test $have_cuda = yes && test $enable_programs = yes], [
    AC_MSG_CHECKING([for cuBLAS])
    LOCKSTEP_TRY_LINK([$CUDA_CPPFLAGS], [$cuda_ldflags -lcublas $CUDA_LIBS], [#include <cublas_v2.h>],
      [return cublasDestroy(nullptr);],
      [have_cublas=yes cublas_summary=yes CUBLAS_LIBS="$cuda_ldflags -lcublas"],
      [cublas_summary="no, so lockstep-train runs on the CPU only (install libcublas-dev)"])
    AC_MSG_RESULT([$have_cublas])
  ])
  AS_CASE([$with_cublas/$have_cublas/$enable_programs], [no/* | auto/*], [],
    [*/no/yes], [LOCKSTEP_MISSING([cuBLAS], [NVIDIA's libcublas-dev], [drop --with-cublas])])
  AC_SUBST([CUBLAS_LIBS])
  AM_CONDITIONAL([HAVE_CUBLAS], [test $have_cublas = yes])
])
