# LOCKSTEP_LZF
# Sets the conditional HAVE_LZF, and substitutes it with LZF_CPPFLAGS and LZF_LIBS.
AC_DEFUN([LOCKSTEP_LZF], [
  AC_ARG_WITH([lzf],
    [AS_HELP_STRING([--without-lzf],
      [do not read files that h5py compressed with LZF @<:@read if liblzf is found@:>@])],
    [], [with_lzf=auto])
  AC_ARG_VAR([LZF_CPPFLAGS], [preprocessor flags for liblzf, overriding pkg-config])
  AC_ARG_VAR([LZF_LIBS], [linker flags for liblzf, overriding pkg-config])
  AS_CASE([$with_lzf], [yes | no | auto], [],
    [AC_MSG_ERROR([--with-lzf takes no value: set LZF_CPPFLAGS and LZF_LIBS])])

  have_lzf=no lzf_summary=no
  AS_IF([test "$with_lzf" != no], [
    AC_MSG_CHECKING([for liblzf])
    LOCKSTEP_PKG_CONFIG([LZF], [liblzf], [-llzf])
    LOCKSTEP_SYSTEM_INCLUDES([LZF_CPPFLAGS])
    LOCKSTEP_TRY_LINK([$LZF_CPPFLAGS], [$LZF_LIBS], [extern "C" {
#include <lzf.h>
}], [char out; return lzf_decompress("", 1, &out, 1);],
      [have_lzf=yes lzf_summary=$LZF_LIBS],
      [lzf_summary="no (install liblzf-dev to read files that h5py compressed with LZF)"])
    AC_MSG_RESULT([$have_lzf])
  ])
  AS_IF([test $have_lzf = no], [
    LZF_CPPFLAGS= LZF_LIBS=
    AS_IF([test "$with_lzf" = yes],
      [LOCKSTEP_MISSING([liblzf], [liblzf-dev], [set LZF_CPPFLAGS and LZF_LIBS])])
  ])
  AC_SUBST([HAVE_LZF], [$have_lzf])
  AM_CONDITIONAL([HAVE_LZF], [test $have_lzf = yes])
])
