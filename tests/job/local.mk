test_programs += tests/job/job_test
tests_job_job_test_SOURCES = tests/job/stop_test.cpp
tests_job_job_test_LDADD = $(test_libs)
