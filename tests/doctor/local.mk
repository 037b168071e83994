test_programs += tests/doctor/findings_test
tests_doctor_findings_test_SOURCES = \
  tests/doctor/findings_test.cpp \
  tools/doctor/findings.cpp \
  tools/doctor/survey.cpp
tests_doctor_findings_test_LDADD = $(test_libs)
python_tests += tests/doctor/test_doctor.py
