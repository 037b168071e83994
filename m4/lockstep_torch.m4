# LOCKSTEP_TORCH
# Sets the conditionals HAVE_TORCH and HAVE_TORCH_CUDA, and substitutes TORCH_CPPFLAGS and TORCH_LIBS.
# Only the examples and tests of lockstep/torch.hpp use them: the library never links libtorch.
AC_DEFUN([LOCKSTEP_TORCH], [
  AC_ARG_WITH([torch],
    [AS_HELP_STRING([--with-torch@<:@=DIR@:>@],
      [build the libtorch examples; DIR is libtorch's prefix, or Python's torch folder @<:@no@:>@])],
    [], [with_torch=no])

  have_torch=no have_torch_cuda=no torch_summary="no (pass --with-torch to build its examples)"
  AS_IF([test "$with_torch" != no], [
    AC_MSG_CHECKING([for libtorch])
    AS_IF([test "$with_torch" = yes], [with_torch=/usr], [
      LOCKSTEP_FOLDER([--with-torch], [with_torch], [include/torch])
      TORCH_LIBS="-L$with_torch/lib -Wl,-rpath,$with_torch/lib"
    ])
    TORCH_CPPFLAGS="-I$with_torch/include -I$with_torch/include/torch/csrc/api/include"
    LOCKSTEP_SYSTEM_INCLUDES([TORCH_CPPFLAGS])
    TORCH_LIBS="$TORCH_LIBS -ltorch -ltorch_cpu -lc10"
    AS_IF([test -e "$with_torch/lib/libtorch_cuda.so"], [
      # Nothing names a symbol of libtorch_cuda, which registers its kernels as it loads. One word,
      # because libtool would part the flags from the library.
      TORCH_LIBS="$TORCH_LIBS -lc10_cuda -Wl,--push-state,--no-as-needed,-ltorch_cuda,--pop-state"
      have_torch_cuda=yes
    ])
    LOCKSTEP_TRY_LINK([$TORCH_CPPFLAGS], [$TORCH_LIBS], [#include <c10/core/DeviceType.h>
#include <torch/version.h>], [return c10::DeviceTypeName(c10::kCPU).empty();],
      [have_torch=yes torch_summary="$with_torch, CUDA: $have_torch_cuda"],
      [LOCKSTEP_MISSING([libtorch], [libtorch-dev], [pass --with-torch=DIR])])
    AC_MSG_RESULT([$have_torch])
  ])
  AC_SUBST([TORCH_CPPFLAGS])
  AC_SUBST([TORCH_LIBS])
  AM_CONDITIONAL([HAVE_TORCH], [test $have_torch = yes])
  AM_CONDITIONAL([HAVE_TORCH_CUDA], [test $have_torch_cuda = yes])
])
