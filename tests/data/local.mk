test_programs += tests/data/data_test
tests_data_data_test_SOURCES = tests/data/sampler_check_test.cpp tests/data/sampler_test.cpp
tests_data_data_test_LDADD = $(test_libs)

test_programs += tests/data/in_situ_test
tests_data_in_situ_test_SOURCES = tests/data/reservoir_test.cpp tests/data/statistics_test.cpp
tests_data_in_situ_test_LDADD = $(test_libs)
