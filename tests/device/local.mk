test_programs += tests/device/device_test
tests_device_device_test_SOURCES = tests/device/device_test.cpp
tests_device_device_test_LDADD = $(test_libs)
