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
