# LOCKSTEP_CBLAS
# Substitutes CBLAS_CPPFLAGS and CBLAS_LIBS, for the examples, and sets have_openblas.
AC_DEFUN([LOCKSTEP_CBLAS], [
  AC_ARG_VAR([CBLAS_CPPFLAGS], [preprocessor flags for any CBLAS, overriding pkg-config])
  AC_ARG_VAR([CBLAS_LIBS], [linker flags for any CBLAS, overriding pkg-config])
  AC_ARG_VAR([OPENBLAS_CPPFLAGS], [another name for CBLAS_CPPFLAGS])
  AC_ARG_VAR([OPENBLAS_LIBS], [another name for CBLAS_LIBS])
  AC_MSG_CHECKING([for a CBLAS])
  given_cppflags=${CBLAS_CPPFLAGS:-$OPENBLAS_CPPFLAGS} given_libs=${CBLAS_LIBS:-$OPENBLAS_LIBS}
  # The last is for a compiler wrapper that links one by itself, as a Cray's does.
  for lockstep_name in openblas flexiblas blis mkl-dynamic-lp64-seq cblas blas m; do
    CBLAS_CPPFLAGS=$given_cppflags CBLAS_LIBS=$given_libs
    LOCKSTEP_PKG_CONFIG([CBLAS], [$lockstep_name], [-l$lockstep_name])
    LOCKSTEP_SYSTEM_INCLUDES([CBLAS_CPPFLAGS])
    LOCKSTEP_TRY_LINK([$CBLAS_CPPFLAGS], [$CBLAS_LIBS], [#include "$srcdir/examples/blas/blas.hpp"],
      [cblas_sscal(0, 0, nullptr, 1);], [break])
  done
  AS_IF([test $lockstep_links = yes], [
    AC_MSG_RESULT([$CBLAS_LIBS])
    LOCKSTEP_TRY_LINK([$CBLAS_CPPFLAGS], [$CBLAS_LIBS], [#include <cblas.h>],
      [openblas_set_num_threads(1);], [have_openblas=yes])
  ], [
    AC_MSG_RESULT([no])
    LOCKSTEP_MISSING([a CBLAS], [libopenblas-dev], [set CBLAS_CPPFLAGS and CBLAS_LIBS])
  ])
])
