test_programs += tests/team/team_test
tests_team_team_test_SOURCES = \
  tests/team/failure_test.cpp \
  tests/team/placement_test.cpp \
  tests/team/team_test.cpp \
  tests/team/variable.hpp
tests_team_team_test_LDADD = $(test_libs)

check_PROGRAMS += tests/team/scenarios
tests_team_scenarios_SOURCES = tests/team/scenarios.cpp
tests_team_scenarios_LDADD = $(test_libs)
python_tests += tests/team/test_faults.py

check_PROGRAMS += tests/team/freezing
tests_team_freezing_SOURCES = tests/team/freezing.cpp
python_tests += tests/team/test_freezing.py
