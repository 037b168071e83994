# LOCKSTEP_TEST_TOOLS
# Sets the conditional CAN_TEST, and substitutes BOOST_TEST_CPPFLAGS, BOOST_TEST_LIBS and PYTHON.
# What is missing here stops `make check` alone.
AC_DEFUN([LOCKSTEP_TEST_TOOLS], [
  AC_ARG_VAR([BOOST_TEST_CPPFLAGS], [preprocessor flags for Boost.Test])
  AC_ARG_VAR([BOOST_TEST_LIBS], [linker flags for Boost.Test's shared library])
  AC_ARG_VAR([PYTHON], [the Python that runs the tests, with pytest, numpy, h5py and torch])
  tests_need= tests_summary=no
  AS_IF([test $enable_programs = yes], [_LOCKSTEP_FIND_TEST_TOOLS])
  AC_SUBST([TESTS_NEED], [$tests_need])
  AM_CONDITIONAL([CAN_TEST], [test "$tests_summary" = yes])
])

AC_DEFUN([_LOCKSTEP_FIND_TEST_TOOLS], [
  AC_MSG_CHECKING([for Boost.Test])
  BOOST_TEST_CPPFLAGS="$BOOST_TEST_CPPFLAGS -DBOOST_TEST_DYN_LINK"
  LOCKSTEP_SYSTEM_INCLUDES([BOOST_TEST_CPPFLAGS])
  : "${BOOST_TEST_LIBS:=-lboost_unit_test_framework}"
  LOCKSTEP_TRY_LINK([$BOOST_TEST_CPPFLAGS], [$BOOST_TEST_LIBS],
    [#include <boost/test/debug.hpp>], [return boost::debug::under_debugger();], [],
    [tests_need=" libboost-test-dev"])
  AC_MSG_RESULT([$lockstep_links])

  # The system's Python may be hidden on PATH by one that lacks the system's packages.
  AC_MSG_CHECKING([for a Python with pytest and h5py])
  tests_python=no
  for lockstep_python in ${PYTHON:-python3 /usr/bin/python3}; do
    AS_IF([AM_RUN_LOG([$lockstep_python -c 'import h5py, pytest'])], [
      tests_python=`$lockstep_python -c 'import sys; print(sys.executable)'`
      break
    ])
  done
  AC_MSG_RESULT([$tests_python])
  AS_IF([test "$tests_python" = no], [tests_need="$tests_need python3-pytest python3-h5py"],
    [PYTHON=$tests_python])

  AS_IF([test -z "$tests_need"], [tests_summary=yes], [tests_summary="no (install$tests_need)"])
])
