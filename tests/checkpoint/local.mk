check_LTLIBRARIES += tests/checkpoint/libfixtures.la
tests_checkpoint_libfixtures_la_SOURCES = \
  tests/checkpoint/file_calls.cpp \
  tests/checkpoint/file_calls.hpp \
  tests/checkpoint/fixtures.cpp \
  tests/checkpoint/fixtures.hpp
tests_checkpoint_libfixtures_la_LIBTOOLFLAGS = --tag=disable-static
tests_checkpoint_libfixtures_la_LDFLAGS =
checkpoint_test_libs = tests/checkpoint/libfixtures.la $(test_libs) -ldl

test_programs += tests/checkpoint/checkpoint_test
tests_checkpoint_checkpoint_test_SOURCES = \
  tests/checkpoint/background_test.cpp \
  tests/checkpoint/distributed_test.cpp \
  tests/checkpoint/exchange_test.cpp \
  tests/checkpoint/load_options_test.cpp \
  tests/checkpoint/ragged_test.cpp \
  tests/checkpoint/retention_test.cpp \
  tests/checkpoint/round_trip_test.cpp \
  tests/checkpoint/values_test.cpp
tests_checkpoint_checkpoint_test_LDADD = $(checkpoint_test_libs)

test_programs += tests/checkpoint/failure_test
tests_checkpoint_failure_test_SOURCES = \
  tests/checkpoint/damage_test.cpp \
  tests/checkpoint/failure_test.cpp \
  tests/checkpoint/folder_test.cpp
tests_checkpoint_failure_test_LDADD = $(checkpoint_test_libs)

test_programs += tests/checkpoint/large_test
tests_checkpoint_large_test_SOURCES = tests/checkpoint/large_test.cpp
tests_checkpoint_large_test_LDADD = $(checkpoint_test_libs)

check_PROGRAMS += tests/checkpoint/checkpoint_job
tests_checkpoint_checkpoint_job_SOURCES = tests/checkpoint/checkpoint_job.cpp
tests_checkpoint_checkpoint_job_LDADD = $(checkpoint_test_libs)

check_PROGRAMS += tests/checkpoint/exchange_job
tests_checkpoint_exchange_job_SOURCES = tests/checkpoint/exchange_job.cpp
tests_checkpoint_exchange_job_LDADD = $(checkpoint_test_libs)

check_PROGRAMS += tests/checkpoint/other_hdf5
tests_checkpoint_other_hdf5_SOURCES = tests/checkpoint/other_hdf5.c

if HAVE_FORTRAN
check_PROGRAMS += tests/checkpoint/fortran-teardown-test
tests_checkpoint_fortran_teardown_test_SOURCES = tests/checkpoint/teardown_test.f90
tests_checkpoint_fortran_teardown_test_FCFLAGS = $(fortran_flags)
tests_checkpoint_fortran_teardown_test_LDADD = $(fortran_libs)
$(tests_checkpoint_fortran_teardown_test_OBJECTS): lib/liblockstep_fortran.la

check_PROGRAMS += tests/checkpoint/fortran-solver-test
tests_checkpoint_fortran_solver_test_SOURCES = tests/checkpoint/solver_test.f90
tests_checkpoint_fortran_solver_test_FCFLAGS = $(fortran_flags) -I$(srcdir)/tests/bindings/fortran \
  $(FC_MODOUT)$(abs_builddir)/tests/checkpoint
CLEANFILES += tests/checkpoint/commit_listener.$(FC_MODEXT)
tests_checkpoint_fortran_solver_test_LDADD = $(fortran_libs)
$(tests_checkpoint_fortran_solver_test_OBJECTS): lib/liblockstep_fortran.la
endif

python_tests += \
  tests/checkpoint/test_crashes.py \
  tests/checkpoint/test_exchange.py \
  tests/checkpoint/test_format.py \
  tests/checkpoint/test_fortran_arrays.py \
  tests/checkpoint/test_hosts.py \
  tests/checkpoint/test_load_parameters.py \
  tests/checkpoint/test_solver.py
test_files += tests/checkpoint/version-1.h5

fuzz_programs += tests/checkpoint/reader_fuzz
tests_checkpoint_reader_fuzz_SOURCES = tests/checkpoint/reader_fuzz.cpp
tests_checkpoint_reader_fuzz_LDADD = $(fuzz_libs)
EXTRA_DIST += tests/checkpoint/make-fixtures tests/checkpoint/reader_seeds
