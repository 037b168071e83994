# LOCKSTEP_HDF5
# Substitutes HDF5_CPPFLAGS and HDF5_LIBS. Serial and parallel builds both serve, but a parallel one
# must be made for the same MPI.
AC_DEFUN([LOCKSTEP_HDF5], [
  AC_ARG_WITH([hdf5],
    [AS_HELP_STRING([--with-hdf5=DIR],
      [HDF5's prefix, or its pkg-config name such as hdf5-serial @<:@hdf5@:>@])],
    [], [with_hdf5=hdf5])
  AC_ARG_VAR([HDF5_CPPFLAGS], [preprocessor flags for HDF5, overriding --with-hdf5])
  AC_ARG_VAR([HDF5_LIBS], [linker flags for HDF5, overriding --with-hdf5])
  AS_CASE([$with_hdf5],
    [no], [AC_MSG_ERROR([Lockstep cannot be built without HDF5])],
    [yes], [with_hdf5=hdf5])

  AC_MSG_CHECKING([for HDF5])
  AS_CASE([$with_hdf5],
    [*/*], [
      hdf5_libdir=$with_hdf5/lib
      test -e "$with_hdf5/lib64/libhdf5.so" && hdf5_libdir=$with_hdf5/lib64
      : "${HDF5_CPPFLAGS:=-I$with_hdf5/include}"
      : "${HDF5_LIBS:=-L$hdf5_libdir -Wl,-rpath,$hdf5_libdir -lhdf5}"
    ],
    [LOCKSTEP_PKG_CONFIG([HDF5], [$with_hdf5], [-lhdf5])])
  LOCKSTEP_SYSTEM_INCLUDES([HDF5_CPPFLAGS])
  LOCKSTEP_TRY_LINK([$MPI_CPPFLAGS $HDF5_CPPFLAGS], [$HDF5_LIBS $MPI_LIBS], [#include <hdf5.h>
static_assert(H5_VERSION_GE(1, 10, 2));], [return H5open();], [],
    [LOCKSTEP_MISSING([HDF5 1.10.2 or later], [libhdf5-openmpi-dev], [pass --with-hdf5=DIR])])
  AC_MSG_RESULT([$lockstep_links])
  hdf5_summary=$HDF5_LIBS
])
