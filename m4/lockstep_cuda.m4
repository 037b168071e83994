# LOCKSTEP_CUDA
# Sets the conditional HAVE_CUDA, and substitutes NVCC, NVCC_ARCH_FLAGS, CUDA_CPPFLAGS and CUDA_LIBS.
# Only the runtime is linked, never the driver, so the result runs where there is none.
AC_DEFUN([LOCKSTEP_CUDA], [
  AC_ARG_WITH([cuda],
    [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@], [the CUDA toolkit @<:@used if found@:>@])],
    [], [with_cuda=auto])
  AC_ARG_WITH([cuda-arch],
    [AS_HELP_STRING([--with-cuda-arch=LIST],
      [GPU architectures, such as 80,90; or native, for this machine's GPUs. The last is also kept
       as PTX, for later GPUs @<:@all-major: each that the toolkit has, from 75@:>@])],
    [], [with_cuda_arch=all-major])
  AC_ARG_VAR([NVCC], [the CUDA compiler])
  AC_ARG_VAR([NVCCFLAGS], [flags for the CUDA compiler, such as -ccbin=g++-12])
  : "${NVCCFLAGS=-O2}"

  have_cuda=no cuda_summary=no
  AS_IF([test "$with_cuda" != no], [
    AC_MSG_CHECKING([for CUDA])
    _LOCKSTEP_CUDA_PATHS
    AS_IF([test -x "$cuda_home/bin/nvcc"], [
      LOCKSTEP_TRY_LINK([$CUDA_CPPFLAGS], [$CUDA_LIBS], [#include <cuda_runtime_api.h>
static_assert(CUDART_VERSION >= 12000);], [int count; return cudaGetDeviceCount(&count);],
        [have_cuda=yes])
    ])
    AC_MSG_RESULT([$have_cuda])
    AS_IF([test $have_cuda = yes], [_LOCKSTEP_NVCC],
      [test "$with_cuda" = auto],
      [cuda_summary="no (install NVIDIA's cuda-toolkit, 12 or later, or pass --with-cuda=DIR)"],
      [LOCKSTEP_MISSING([CUDA 12 or later], [NVIDIA's cuda-toolkit], [pass --with-cuda=DIR])])
  ])
  AS_IF([test $have_cuda = no], [CUDA_CPPFLAGS= CUDA_LIBS=])
  AC_SUBST([CUDA_CPPFLAGS])
  AC_SUBST([CUDA_LIBS])
  AM_CONDITIONAL([HAVE_CUDA], [test $have_cuda = yes])
])

AC_DEFUN([_LOCKSTEP_CUDA_PATHS], [
  AS_CASE([$with_cuda],
    [yes | auto], [
      cuda_home=`command -v "${NVCC:-nvcc}"`
      cuda_home=${cuda_home%/bin/nvcc}
      test -d "$cuda_home" || cuda_home=${CUDA_HOME:-/usr/local/cuda}
    ],
    [
      LOCKSTEP_FOLDER([--with-cuda], [with_cuda], [bin/nvcc])
      cuda_home=$with_cuda
    ])
  : "${NVCC:=$cuda_home/bin/nvcc}"
  CUDA_CPPFLAGS=-I$cuda_home/include
  LOCKSTEP_SYSTEM_INCLUDES([CUDA_CPPFLAGS])
  cuda_ldflags=
  for cuda_libdir in "$cuda_home/lib" "$cuda_home/lib64"; do
    test -e "$cuda_libdir/libcudart.so" && cuda_ldflags="-L$cuda_libdir -Wl,-rpath,$cuda_libdir"
  done
  # nvcc's objects need the C++ library even in a program that has no other C++ source.
  CUDA_LIBS="$cuda_ldflags -lcudart -lstdc++ -lm"
])

# A GPU runs the code of any earlier architecture of its major version, so one of each serves all.
AC_DEFUN([_LOCKSTEP_CUDA_ARCHITECTURES], [
  cuda_known=`$NVCC --list-gpu-code 2>&AS_MESSAGE_LOG_FD | sed -n 's/^sm_\(@<:@0-9@:>@*\)$/\1/p' | sort -n`
  cuda_majors=`echo "$cuda_known" | awk '$[]1 == 75 || ($[]1 > 75 && $[]1 % 10 == 0)' | paste -sd, -`
  AS_CASE([$with_cuda_arch],
    [all-major | yes], [with_cuda_arch=$cuda_majors],
    [native], [
      _LOCKSTEP_GPUS_PRESENT
      # A GPU that is newer than the toolkit gets the newest code that it can run.
      with_cuda_arch=`for cuda_gpu in $cuda_present; do
        echo "$cuda_known" | awk -v gpu=$cuda_gpu '$[]1 <= gpu { best = $[]1 } END { print best ? best : gpu }'
      done | sort -nu | paste -sd, -`
      # With no GPU to ask, as on a login node, the oldest one's PTX serves whichever the job gets.
      : "${with_cuda_arch:=${cuda_majors%%,*}}"
    ])
])

# Sets cuda_present to the architecture of each GPU that configure can see. It opens no context.
AC_DEFUN([_LOCKSTEP_GPUS_PRESENT], [
  cuda_present=
  lockstep_saved_CPPFLAGS=$CPPFLAGS lockstep_saved_LIBS=$LIBS
  CPPFLAGS="$CUDA_CPPFLAGS $CPPFLAGS" LIBS="$CUDA_LIBS $LIBS"
  AC_LINK_IFELSE([AC_LANG_PROGRAM([[#include <cuda_runtime_api.h>
#include <stdio.h>]], [[
    int count = 0, major = 0, minor = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) return 0;
    for (int gpu = 0; gpu < count; ++gpu) {
      if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu) == cudaSuccess &&
          cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, gpu) == cudaSuccess)
        printf("%d%d ", major, minor);
    }]])], [cuda_present=`./conftest$EXEEXT 2>&AS_MESSAGE_LOG_FD`])
  CPPFLAGS=$lockstep_saved_CPPFLAGS LIBS=$lockstep_saved_LIBS
])

AC_DEFUN([_LOCKSTEP_NVCC], [
  _LOCKSTEP_CUDA_ARCHITECTURES
  for cuda_arch in `echo "$with_cuda_arch" | sed 's/,/ /g; s/sm_//g'`; do
    NVCC_ARCH_FLAGS="$NVCC_ARCH_FLAGS -gencode=arch=compute_$cuda_arch,code=sm_$cuda_arch"
  done
  AC_SUBST([NVCC_ARCH_FLAGS],
    ["$NVCC_ARCH_FLAGS -gencode=arch=compute_$cuda_arch,code=compute_$cuda_arch"])

  AC_MSG_CHECKING([whether $NVCC compiles for $with_cuda_arch])
  echo '__global__ void kernel() {}' >conftest.cu
  AS_IF([AM_RUN_LOG([$NVCC $CXX_STANDARD $NVCC_ARCH_FLAGS $NVCCFLAGS -c conftest.cu])],
    [AC_MSG_RESULT([yes])],
    [AC_MSG_FAILURE([nvcc failed. Check --with-cuda-arch, give it a host compiler that it supports
(NVCCFLAGS=-ccbin=g++-12), or pass --without-cuda])])
  rm -f conftest.cu conftest.o
  cuda_summary="$cuda_home, architectures $with_cuda_arch"
])
