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
      LOCKSTEP_FOLDER([--with-hdf5], [with_hdf5], [include/hdf5.h])
      LOCKSTEP_LIBRARY_FOLDER([$with_hdf5], [libhdf5.*])
      : "${HDF5_CPPFLAGS:=-I$with_hdf5/include}"
      : "${HDF5_LIBS:=$lockstep_ldflags -lhdf5}"
    ],
    [hdf5], [LOCKSTEP_PKG_CONFIG([HDF5], [hdf5], [-lhdf5])],
    [
      PKG_CHECK_EXISTS([$with_hdf5], [],
        [AC_MSG_ERROR([--with-hdf5=$with_hdf5: pkg-config has no such name. A folder needs a slash.])])
      LOCKSTEP_PKG_CONFIG([HDF5], [$with_hdf5], [-lhdf5])
    ])
  LOCKSTEP_SYSTEM_INCLUDES([HDF5_CPPFLAGS])
  LOCKSTEP_TRY_LINK([$MPI_CPPFLAGS $HDF5_CPPFLAGS], [$HDF5_LIBS $MPI_LIBS], [#include <hdf5.h>],
    [return H5Pset_file_locking(H5P_DEFAULT, false, true);], [],
    [LOCKSTEP_MISSING([HDF5 1.10.7, 1.12.1 or later], [libhdf5-openmpi-dev], [pass --with-hdf5=DIR])])
  AC_MSG_RESULT([$lockstep_links])
  LOCKSTEP_SAME_MPI([HDF5], [$HDF5_LIBS],
    [Pass --with-hdf5 one that is serial (hdf5-serial on Debian), or built for this MPI.])
  hdf5_summary=$HDF5_LIBS
])
