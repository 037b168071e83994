test_programs += tests/reduce/ordered_test
tests_reduce_ordered_test_SOURCES = tests/reduce/ordered_test.cpp
tests_reduce_ordered_test_LDADD = $(test_libs)

test_programs += tests/step/step_test
tests_step_step_test_SOURCES = \
  tests/step/limits_test.cpp \
  tests/step/mid_step_test.cpp \
  tests/step/state_test.cpp
tests_step_step_test_LDADD = $(test_libs)
python_tests += tests/step/test_layers.py

test_programs += tests/replica/replica_test
tests_replica_replica_test_SOURCES = \
  tests/replica/agreement_test.cpp \
  tests/replica/buckets_test.cpp \
  tests/replica/compression_test.cpp \
  tests/replica/reduction_test.cpp \
  tests/replica/refusals_test.cpp \
  tests/replica/replication_test.cpp \
  tests/replica/rows_test.cpp
tests_replica_replica_test_LDADD = $(test_libs)

test_programs += tests/replica/threads_test
tests_replica_threads_test_SOURCES = tests/replica/threads_test.cpp
tests_replica_threads_test_LDADD = $(test_libs)

test_programs += tests/replica/large_test
tests_replica_large_test_SOURCES = tests/replica/large_test.cpp
tests_replica_large_test_LDADD = $(test_libs)
