test_programs += tests/reduce/ordered_test
tests_reduce_ordered_test_SOURCES = tests/reduce/ordered_test.cpp
tests_reduce_ordered_test_LDADD = $(test_libs)
