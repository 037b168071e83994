if HAVE_CUDA
test_programs += tests/stand_in/stand_in_test
endif
tests_stand_in_stand_in_test_SOURCES = \
  tests/stand_in/cuda/devices.cpp \
  tests/stand_in/cuda/kernels.cpp \
  tests/stand_in/cuda/machine.cpp \
  tests/stand_in/cuda/machine.hpp \
  tests/stand_in/cuda/memory.cpp \
  tests/stand_in/cuda/stand_in.hpp \
  tests/stand_in/cuda/stream.hpp \
  tests/stand_in/cuda/streams.cpp \
  tests/stand_in/fixtures.cpp \
  tests/stand_in/fixtures.hpp \
  tests/stand_in/lifecycle_test.cpp \
  tests/stand_in/nvtx_test.cpp \
  tests/stand_in/placement_test.cpp \
  tests/stand_in/stray_test.cpp \
  tests/stand_in/threads_test.cpp \
  tools/doctor/examine.cpp \
  tools/doctor/survey.cpp
if HAVE_NCCL
tests_stand_in_stand_in_test_SOURCES += \
  tests/stand_in/cuda/nccl.cpp \
  tests/stand_in/nccl_failure_test.cpp \
  tests/stand_in/nccl_test.cpp \
  tests/stand_in/optimizer_test.cpp \
  tests/support/standard_error.cpp
endif
## Neither CUDA nor NCCL is linked. libcore is an archive, so its CUDA kernels are left out too.
tests_stand_in_stand_in_test_LDADD = tests/support/libmain.la lib/libcore.la \
  $(HDF5_LIBS) $(LZF_LIBS) $(FMT_LIBS) $(XXHASH_LIBS) $(MPI_LIBS) $(BOOST_TEST_LIBS)
