test_programs += tests/doctor/findings_test
tests_doctor_findings_test_SOURCES = \
  tests/doctor/findings_test.cpp \
  tools/doctor/findings.cpp \
  tools/doctor/survey.cpp
tests_doctor_findings_test_LDADD = $(test_libs)

test_programs += tests/doctor/host_memory_test
tests_doctor_host_memory_test_SOURCES = tests/doctor/host_memory_test.cpp
tests_doctor_host_memory_test_LDADD = $(test_libs)

python_tests += tests/doctor/test_doctor.py
