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
  tests/checkpoint/round_trip_test.cpp
tests_checkpoint_checkpoint_test_LDADD = $(checkpoint_test_libs)

test_programs += tests/checkpoint/failure_test
tests_checkpoint_failure_test_SOURCES = \
  tests/checkpoint/damage_test.cpp \
  tests/checkpoint/failure_test.cpp
tests_checkpoint_failure_test_LDADD = $(checkpoint_test_libs)
