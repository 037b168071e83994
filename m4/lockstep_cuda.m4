# LOCKSTEP_CUDA
# Sets the conditional HAVE_CUDA, and substitutes NVCC, NVCC_ARCH_FLAGS, CUDA_CPPFLAGS, CUDA_LIBS and
# CUBLAS_LIBS. Only the runtime is linked, never the driver, so the result runs where there is none.
AC_DEFUN([LOCKSTEP_CUDA], [
  AC_ARG_WITH([cuda],
    [AS_HELP_STRING([--with-cuda@<:@=DIR@:>@], [the CUDA toolkit @<:@used if found@:>@])],
    [], [with_cuda=auto])
  AC_ARG_WITH([cuda-arch],
    [AS_HELP_STRING([--with-cuda-arch=LIST],
      [GPU architectures; the last is also kept as PTX, for later GPUs @<:@80,90@:>@])],
    [], [with_cuda_arch=80,90])
  AC_ARG_VAR([NVCC], [the CUDA compiler])
  AC_ARG_VAR([NVCCFLAGS], [flags for the CUDA compiler, such as -ccbin=g++-12])
  : "${NVCCFLAGS=-O2}"

  have_cuda=no cuda_summary=no
  AS_IF([test "$with_cuda" != no], [
    AC_MSG_CHECKING([for CUDA])
    _LOCKSTEP_CUDA_PATHS
    AS_IF([test -x "$cuda_home/bin/nvcc"], [
      LOCKSTEP_TRY_LINK([$CUDA_CPPFLAGS], [$CUBLAS_LIBS $CUDA_LIBS], [#include <cuda_runtime_api.h>
static_assert(CUDART_VERSION >= 12000);], [int count; return cudaGetDeviceCount(&count);],
        [have_cuda=yes])
    ])
    AC_MSG_RESULT([$have_cuda])
    AS_IF([test $have_cuda = yes], [_LOCKSTEP_NVCC],
      [test "$with_cuda" = auto],
      [cuda_summary="no (install NVIDIA's cuda-toolkit, 12 or later, or pass --with-cuda=DIR)"],
      [LOCKSTEP_MISSING([CUDA 12 or later], [NVIDIA's cuda-toolkit], [pass --with-cuda=DIR])])
  ])
  AS_IF([test $have_cuda = no], [CUDA_CPPFLAGS= CUDA_LIBS= CUBLAS_LIBS=])
  AC_SUBST([CUDA_CPPFLAGS])
  AC_SUBST([CUDA_LIBS])
  AC_SUBST([CUBLAS_LIBS])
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
  CUBLAS_LIBS="$cuda_ldflags -lcublas"
])

AC_DEFUN([_LOCKSTEP_NVCC], [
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
