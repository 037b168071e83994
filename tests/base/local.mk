test_programs += tests/base/base_test
tests_base_base_test_SOURCES = tests/base/base_test.cpp
tests_base_base_test_LDADD = $(test_libs)

fuzz_programs += tests/base/settings_fuzz
tests_base_settings_fuzz_SOURCES = tests/base/settings_fuzz.cpp
tests_base_settings_fuzz_LDADD = $(fuzz_libs)
EXTRA_DIST += tests/base/settings_seeds
