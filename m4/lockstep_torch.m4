# LOCKSTEP_TORCH
# Sets the conditionals HAVE_TORCH, HAVE_TORCH_PLUGIN and HAVE_TORCH_PLUGIN_CUDA, and substitutes
# TORCH_CPPFLAGS and TORCH_LIBS. The plug-in for networks and the programs that show and test
# lockstep/torch.hpp use them: the library never links libtorch.
AC_DEFUN([LOCKSTEP_TORCH], [
  AC_ARG_WITH([torch],
    [AS_HELP_STRING([--with-torch@<:@=DIR@:>@],
      [build the plug-in for networks; DIR is libtorch's prefix, or Python's torch folder @<:@no@:>@])],
    [], [with_torch=no])

  have_torch=no have_torch_cuda=no have_torch_plugin=no
  torch_summary="no (pass --with-torch=DIR to train PyTorch networks in C++, C and Fortran)"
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
    AS_IF([test $have_torch = yes && test "$enable_shared" = yes], [
      LOCKSTEP_TRY_LINK([$TORCH_CPPFLAGS], [], [#include <torch/version.h>],
        [static_assert(TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 211);],
        [have_torch_plugin=yes])
    ])
    AS_IF([test $have_torch_plugin = no],
      [torch_summary="$torch_summary; no plug-in for networks, which needs 2.11 and shared libraries"])
  ])
  AC_SUBST([TORCH_CPPFLAGS])
  AC_SUBST([TORCH_LIBS])
  AM_CONDITIONAL([HAVE_TORCH], [test $have_torch = yes])
  AM_CONDITIONAL([HAVE_TORCH_PLUGIN], [test $have_torch_plugin = yes])
  AM_CONDITIONAL([HAVE_TORCH_PLUGIN_CUDA], [test $have_torch_cuda = yes && test "$have_cuda" = yes])
])
