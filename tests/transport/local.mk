test_programs += tests/transport/transport_test tests/transport/large_test
tests_transport_transport_test_SOURCES = \
  tests/transport/collectives_test.cpp \
  tests/transport/parts_test.cpp \
  tests/transport/ranges_test.cpp
tests_transport_transport_test_LDADD = $(test_libs)
tests_transport_large_test_SOURCES = tests/transport/large_test.cpp
tests_transport_large_test_LDADD = $(test_libs)
