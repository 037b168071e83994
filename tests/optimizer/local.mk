check_LTLIBRARIES += tests/optimizer/libscenario.la
tests_optimizer_libscenario_la_SOURCES = \
  tests/optimizer/scenario/features.cpp \
  tests/optimizer/scenario/features.hpp \
  tests/optimizer/scenario/reference.cpp \
  tests/optimizer/scenario/reference.hpp \
  tests/optimizer/scenario/scenario.cpp \
  tests/optimizer/scenario/scenario.hpp \
  tests/optimizer/scenario/workload.cpp \
  tests/optimizer/scenario/workload.hpp
tests_optimizer_libscenario_la_LIBTOOLFLAGS = --tag=disable-static
tests_optimizer_libscenario_la_LDFLAGS =

check_PROGRAMS += tests/optimizer/print_reference
tests_optimizer_print_reference_SOURCES = tests/optimizer/print_reference.cpp
tests_optimizer_print_reference_LDADD = tests/optimizer/libscenario.la $(test_libs)
python_tests += tests/optimizer/test_reference.py

test_programs += tests/optimizer/optimizer_test
tests_optimizer_optimizer_test_SOURCES = \
  tests/optimizer/optimizer_test.cpp \
  tests/optimizer/precision_test.cpp \
  tests/optimizer/reproducible_test.cpp \
  tests/optimizer/resume_test.cpp \
  tests/optimizer/scenario/trainer.cpp \
  tests/optimizer/scenario/trainer.hpp \
  tests/optimizer/training_test.cpp
tests_optimizer_optimizer_test_LDADD = tests/optimizer/libscenario.la $(test_libs)

test_programs += tests/optimizer/controls_test
tests_optimizer_controls_test_SOURCES = \
  tests/optimizer/controls/average_test.cpp \
  tests/optimizer/controls/custom_rule_test.cpp \
  tests/optimizer/controls/lbfgs_test.cpp \
  tests/optimizer/controls/schedule_test.cpp \
  tests/optimizer/controls/slots_test.cpp \
  tests/optimizer/controls/toy.hpp \
  tests/optimizer/controls/veto_test.cpp
tests_optimizer_controls_test_LDADD = $(test_libs)

test_programs += tests/optimizer/streams_test
tests_optimizer_streams_test_SOURCES = tests/optimizer/streams_test.cpp
tests_optimizer_streams_test_LDADD = $(test_libs)

python_tests += tests/optimizer/test_examples.py
