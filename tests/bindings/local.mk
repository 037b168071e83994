test_programs += tests/bindings/c_test
tests_bindings_c_test_SOURCES = \
  tests/bindings/c_arguments_test.cpp \
  tests/bindings/c_fixture.hpp \
  tests/bindings/c_functions.hpp \
  tests/bindings/c_test.cpp
tests_bindings_c_test_LDADD = $(test_libs)

test_programs += tests/bindings/c_device_test
tests_bindings_c_device_test_SOURCES = tests/bindings/c_device_test.cpp
tests_bindings_c_device_test_LDADD = $(test_libs)

python_tests += \
  tests/bindings/test_coverage.py \
  tests/bindings/test_docs.py \
  tests/bindings/test_examples.py \
  tests/bindings/test_fortran.py \
  tests/bindings/test_fortran_device.py \
  tests/bindings/test_torch.py
test_files += \
  tests/bindings/conftest.py \
  tests/bindings/torch/against_pytorch.py
EXTRA_DIST += \
  tests/bindings/docs/context.f90 \
  tests/bindings/docs/context.h \
  tests/bindings/docs/context.hpp \
  tests/bindings/fortran/expect.inc \
  tests/bindings/released-structs.txt

if HAVE_FORTRAN
fortran_test_needs = lib/liblockstep_fortran.la tests/bindings/fortran/expect.inc

check_PROGRAMS += tests/bindings/fortran-test
tests_bindings_fortran_test_SOURCES = tests/bindings/fortran/module_test.f90
tests_bindings_fortran_test_FCFLAGS = $(fortran_flags)
tests_bindings_fortran_test_LDADD = $(fortran_libs)
$(tests_bindings_fortran_test_OBJECTS): $(fortran_test_needs)

check_PROGRAMS += tests/bindings/fortran-arguments-test
tests_bindings_fortran_arguments_test_SOURCES = tests/bindings/fortran/arguments_test.f90
## A new gfortran warns of one of the mistakes that it makes on purpose.
tests_bindings_fortran_arguments_test_FCFLAGS = $(filter-out -Werror,$(fortran_flags))
tests_bindings_fortran_arguments_test_LDADD = $(fortran_libs)
$(tests_bindings_fortran_arguments_test_OBJECTS): $(fortran_test_needs)

check_PROGRAMS += tests/bindings/fortran-optimizer-test
tests_bindings_fortran_optimizer_test_SOURCES = tests/bindings/fortran/optimizer_test.f90
tests_bindings_fortran_optimizer_test_FCFLAGS = $(fortran_flags) $(FC_MODOUT)$(abs_builddir)/tests/bindings
CLEANFILES += tests/bindings/row_rule.$(FC_MODEXT)
tests_bindings_fortran_optimizer_test_LDADD = $(fortran_libs)
$(tests_bindings_fortran_optimizer_test_OBJECTS): $(fortran_test_needs)

check_PROGRAMS += tests/bindings/fortran-threads-test
tests_bindings_fortran_threads_test_SOURCES = tests/bindings/fortran/threads_test.f90
tests_bindings_fortran_threads_test_FCFLAGS = $(fortran_flags) -pthread
tests_bindings_fortran_threads_test_LDADD = $(fortran_libs)
$(tests_bindings_fortran_threads_test_OBJECTS): $(fortran_test_needs)

check_PROGRAMS += tests/bindings/fortran-c-ptr-test
tests_bindings_fortran_c_ptr_test_SOURCES = tests/bindings/fortran/c_ptr_test.f90
tests_bindings_fortran_c_ptr_test_FCFLAGS = $(fortran_flags)
tests_bindings_fortran_c_ptr_test_LDADD = $(fortran_libs)
$(tests_bindings_fortran_c_ptr_test_OBJECTS): $(fortran_test_needs)

check_PROGRAMS += tests/bindings/fortran-network-test
tests_bindings_fortran_network_test_SOURCES = tests/bindings/fortran/network_test.f90
tests_bindings_fortran_network_test_FCFLAGS = $(fortran_flags) $(openacc_flag)
tests_bindings_fortran_network_test_LDADD = $(fortran_libs)
$(tests_bindings_fortran_network_test_OBJECTS): $(fortran_test_needs)
endif

if HAVE_FORTRAN_I8
check_PROGRAMS += tests/bindings/fortran-wide-integers-test
tests_bindings_fortran_wide_integers_test_SOURCES = tests/bindings/fortran/wide_integers_test.f90
tests_bindings_fortran_wide_integers_test_FCFLAGS = $(AM_FCFLAGS) $(FC_I8_FLAG) $(FC_MODINC)$(i8_modules)
tests_bindings_fortran_wide_integers_test_LDADD = lib/liblockstep_fortran_i8.la lib/liblockstep.la \
  $(MPI_FCLIBS)
$(tests_bindings_fortran_wide_integers_test_OBJECTS): $(fortran_test_needs) lib/liblockstep_fortran_i8.la
endif

if HAVE_OPENACC
openacc_flag = -fopenacc
check_PROGRAMS += tests/bindings/fortran-openacc-test
tests_bindings_fortran_openacc_test_SOURCES = tests/bindings/fortran/openacc_test.f90
tests_bindings_fortran_openacc_test_FCFLAGS = $(fortran_flags) $(openacc_flag)
tests_bindings_fortran_openacc_test_LDADD = $(fortran_libs)
$(tests_bindings_fortran_openacc_test_OBJECTS): $(fortran_test_needs)
endif

if HAVE_TORCH
check_PROGRAMS += tests/bindings/torch-adapter-test
tests_bindings_torch_adapter_test_SOURCES = \
  tests/bindings/torch/adapter_test.cpp \
  tests/bindings/torch/fixture.hpp \
  tests/bindings/torch/gan_cases.hpp \
  tests/bindings/torch/habit_cases.hpp \
  tests/bindings/torch/layout_cases.hpp
tests_bindings_torch_adapter_test_CPPFLAGS = $(AM_CPPFLAGS) $(TORCH_CPPFLAGS)
tests_bindings_torch_adapter_test_CXXFLAGS = $(torch_cxxflags)
tests_bindings_torch_adapter_test_LDADD = $(LDADD) $(TORCH_LIBS)
## Optimizing libtorch's headers would double the time to compile them.
$(tests_bindings_torch_adapter_test_OBJECTS): override CXXFLAGS += -O0 -g0
endif
