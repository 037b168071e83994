# LOCKSTEP_PROG_FC
# Looks for a Fortran compiler. It comes before LT_INIT, for which FC=no means that there is none.
AC_DEFUN([LOCKSTEP_PROG_FC], [
  AC_ARG_ENABLE([fortran],
    [AS_HELP_STRING([--disable-fortran], [omit the Fortran module @<:@built if possible@:>@])],
    [], [enable_fortran=auto])
  AS_IF([test "$enable_fortran" = no], [FC=no])
  AC_PROG_FC
])

# LOCKSTEP_FORTRAN
# Sets the conditionals HAVE_FORTRAN, HAVE_FORTRAN_I8 and, for the tests, HAVE_OPENACC. Substitutes
# MPI_FCFLAGS, MPI_FCLIBS, FC_I8_FLAG, FC_WARNING_FLAGS, FC_BINDING_HEADER (FC's ISO_Fortran_binding.h), FC_MODEXT, FC_MODINC
# and FC_MODOUT.
AC_DEFUN([LOCKSTEP_FORTRAN], [
  AC_ARG_VAR([MPIFC], [MPI's Fortran compiler wrapper, which is only asked for its flags])
  AC_ARG_VAR([MPI_FCFLAGS], [Fortran flags for MPI, overriding MPIFC])
  AC_ARG_VAR([MPI_FCLIBS], [Fortran linker flags for MPI, overriding MPIFC])

  have_fortran=no have_openacc=no fortran_summary=no
  AS_IF([test -n "$FC" && test "$FC" != no], [
    LOCKSTEP_MPI_COMPANION([MPIFC], [mpifort mpif90])
    LOCKSTEP_MPI_WRAPPER([$MPIFC], [MPI_FCFLAGS], [MPI_FCLIBS])
    _LOCKSTEP_FORTRAN_LINKS
  ])
  AS_IF([test $have_fortran = yes], [
      LOCKSTEP_SAME_MPI([MPIFC], [$MPI_FCLIBS], [Set it to the one that goes with $MPICC.])
      AC_FC_MODULE_EXTENSION
      AC_FC_MODULE_FLAG
      AC_FC_MODULE_OUTPUT_FLAG
      _LOCKSTEP_OPENACC_RUNS
      _LOCKSTEP_I8_FLAG
      # gfortran takes every assignment that allocates an array for a read of its bounds.
      AS_IF([$FC --version 2>&1 | grep -q GNU], [
        FC_WARNING_FLAGS="$WARNING_FLAGS -Wno-uninitialized -Wno-maybe-uninitialized"
        AC_SUBST([FC_NARROWING_FLAG], [-Wno-conversion])
      ])
      FC_BINDING_HEADER=`$FC -print-file-name=include/ISO_Fortran_binding.h 2>/dev/null`
      AS_IF([test ! -e "$FC_BINDING_HEADER"], [
        flang_folder=`$FC --version 2>/dev/null | sed -n 's/^InstalledDir: //p'`
        FC_BINDING_HEADER=$flang_folder/../include/flang/ISO_Fortran_binding.h
      ])
      test -e "$FC_BINDING_HEADER" || FC_BINDING_HEADER=
      fortran_summary="$FC $FCFLAGS"
    ],
    [test "$enable_fortran" = auto], [fortran_summary="no (install gfortran, or set FC and MPIFC)"],
    [test "$enable_fortran" != no],
    [LOCKSTEP_MISSING([Fortran 2018 with mpi_f08], [gfortran], [set FC and MPIFC])])
  AC_SUBST([FC_WARNING_FLAGS])
  AC_SUBST([FC_BINDING_HEADER])
  AM_CONDITIONAL([HAVE_FORTRAN], [test $have_fortran = yes])
  AC_SUBST([FC_I8_FLAG])
  AM_CONDITIONAL([HAVE_FORTRAN_I8], [test -n "$FC_I8_FLAG"])
  AM_CONDITIONAL([HAVE_OPENACC], [test $have_openacc = yes])
])

AC_DEFUN([_LOCKSTEP_FORTRAN_LINKS], [
  AC_MSG_CHECKING([whether $FC has mpi_f08 and assumed-rank arrays])
  cat >conftest.f90 <<'FORTRAN'
program conftest
  use mpi_f08
  call MPI_Init()
contains
  subroutine take(array)
    type(*), dimension(..) :: array
  end subroutine
end program
FORTRAN
  AS_IF([AM_RUN_LOG([$FC $MPI_FCFLAGS $FCFLAGS $LDFLAGS -o conftest conftest.f90 $MPI_FCLIBS])],
    [have_fortran=yes])
  rm -f conftest.f90 conftest
  AC_MSG_RESULT([$have_fortran])
])

# The libgomp.so.1 that a program loads may be LLVM's, which has no OpenACC.
AC_DEFUN([_LOCKSTEP_OPENACC_RUNS], [
  AC_MSG_CHECKING([whether $FC has -fopenacc])
  printf '%s\n' 'use openacc' 'call acc_init(acc_device_host)' end >conftest.f90
  AS_IF([AM_RUN_LOG([$FC -fopenacc $FCFLAGS $LDFLAGS -o conftest conftest.f90 && ./conftest])],
    [have_openacc=yes])
  rm -f conftest.f90 conftest
  AC_MSG_RESULT([$have_openacc])
])

AC_DEFUN([_LOCKSTEP_I8_FLAG], [
  AC_MSG_CHECKING([for $FC's flag for a default integer of 64 bits])
  printf '%s\n' 'integer(merge(kind(0), -1, bit_size(0) == 64)) :: i' end >conftest.f90
  for FC_I8_FLAG in -fdefault-integer-8 -i8 ''; do
    AM_RUN_LOG([$FC $FC_I8_FLAG $FCFLAGS -c conftest.f90]) && break
  done
  rm -f conftest.f90 conftest.o
  AC_MSG_RESULT([${FC_I8_FLAG:-none}])
])
