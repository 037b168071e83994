# LOCKSTEP_MPI_WRAPPER(WRAPPER, COMPILE-VARIABLE, LINK-VARIABLE)
# Takes the paths and libraries from a compiler wrapper, and leaves its compiler and its tuning.
AC_DEFUN([LOCKSTEP_MPI_WRAPPER], [
  AS_IF([test -n "$1" && test -z "$[]$2$[]$3"], [
    for lockstep_flag in `$1 -show 2>&AS_MESSAGE_LOG_FD | tr -d '"' | sed 's/-Xlinker  */-Wl,/g'`; do
      AS_CASE([$lockstep_flag],
        [-I* | -D*], [$2="${$2:+$[]$2 }$lockstep_flag"],
        [-Wl,-z,* | -Wl,-B*], [],
        [-L* | -l* | -Wl,*], [$3="${$3:+$[]$3 }$lockstep_flag"])
    done
  ])
])

# LOCKSTEP_MPI_COMPANION(VARIABLE, NAMES)
# Looks first beside MPICC, and with its suffix: mpicc.mpich leads to mpifort.mpich.
AC_DEFUN([LOCKSTEP_MPI_COMPANION], [
  for lockstep_name in $2; do
    lockstep_companion=`echo "$MPICC" | sed -n "s/mpicc\(@<:@^/@:>@*\)\$/$lockstep_name\1/p"`
    AS_IF([test -z "$[]$1" && command -v "$lockstep_companion" >/dev/null], [$1=$lockstep_companion])
  done
  AC_CHECK_PROGS([$1], [$2])
])

# LOCKSTEP_SAME_MPI(WHAT, LIBS, REMEDY)
# A program with two MPIs links without a complaint, and crashes in its first call.
AC_DEFUN([LOCKSTEP_SAME_MPI], [
  echo 'int main() {}' >conftest.cpp
  AS_IF([AM_RUN_LOG([$CXX $LDFLAGS -o conftest conftest.cpp -Wl,--no-as-needed $2 $MPI_LIBS])], [
    lockstep_mpis=`ldd ./conftest 2>&1 | awk '$[]1 ~ /^libmpi(ch)?\.so/ { print $[]1 }' | xargs`
    AS_CASE([$lockstep_mpis], [*' '*],
      [AC_MSG_ERROR([$1 is built for another MPI: programs would load both of $lockstep_mpis.
$3])])
  ])
  rm -f conftest.cpp conftest
])

# LOCKSTEP_MPI
# Substitutes MPI_CPPFLAGS, MPI_LIBS and MPIEXEC. CXX stays the user's: a plain compiler, one behind
# ccache, or a wrapper that needs no flags, as on a Cray.
AC_DEFUN([LOCKSTEP_MPI], [
  AC_ARG_VAR([MPICC], [MPI's C compiler wrapper, which is only asked for its flags])
  AC_ARG_VAR([MPIEXEC], [the MPI launcher that the tests use])
  AC_ARG_VAR([MPI_CPPFLAGS], [preprocessor flags for MPI, overriding MPICC])
  AC_ARG_VAR([MPI_LIBS], [linker flags for MPI, overriding MPICC])
  AC_CHECK_PROGS([MPICC], [mpicc])
  LOCKSTEP_MPI_COMPANION([MPIEXEC], [mpirun mpiexec])
  : "${MPIEXEC:=mpirun}"
  AC_MSG_CHECKING([for MPI])
  LOCKSTEP_MPI_WRAPPER([$MPICC], [MPI_CPPFLAGS], [MPI_LIBS])
  MPI_CPPFLAGS="$MPI_CPPFLAGS -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX"
  AC_SUBST([MPI_PUBLIC_CPPFLAGS], [$MPI_CPPFLAGS])
  LOCKSTEP_SYSTEM_INCLUDES([MPI_CPPFLAGS])
  LOCKSTEP_TRY_LINK([$MPI_CPPFLAGS], [$MPI_LIBS], [#include <mpi.h>],
    [MPI_Request request; return MPI_Ibarrier(MPI_COMM_SELF, &request);], [],
    [LOCKSTEP_MISSING([MPI 3], [libopenmpi-dev], [set MPICC])])
  AC_MSG_RESULT([$lockstep_links])
])
