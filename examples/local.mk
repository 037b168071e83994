check_PROGRAMS +=

noinst_PROGRAMS += examples/minimal
examples_minimal_SOURCES = examples/minimal.cpp
