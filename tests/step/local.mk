test_programs += tests/step/step_test
tests_step_step_test_SOURCES = \
  tests/step/gradient_test.cpp \
  tests/step/limits_test.cpp \
  tests/step/mid_step_test.cpp \
  tests/step/state_test.cpp
tests_step_step_test_LDADD = $(test_libs)
python_tests += tests/step/test_layers.py

test_programs += tests/step/costs_test
tests_step_costs_test_SOURCES = tests/step/costs_test.cpp
tests_step_costs_test_LDADD = $(test_libs)
