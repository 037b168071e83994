test_programs += tests/data/data_test
tests_data_data_test_SOURCES = tests/data/sampler_check_test.cpp tests/data/sampler_test.cpp
tests_data_data_test_LDADD = $(test_libs)
