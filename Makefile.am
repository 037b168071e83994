## One non-recursive build. Each folder has a fragment, local.mk, which names files from the top of
## the tree and appends to these:
##
##   library_sources     liblockstep's .cpp, .cu and private .hpp files
##   pkginclude_HEADERS  public headers
##   bin_PROGRAMS        installed programs
##   noinst_PROGRAMS     programs that `make` builds and does not install
##   test_programs       Boost.Test programs; they link $(test_libs)
##   python_tests        pytest files
##   check_PROGRAMS      programs that pytest files launch, examples among them
##   fuzz_programs       libFuzzer targets; they link $(fuzz_libs)
##   test_files          modules, scripts and data that the tests read
##   dist_doc_DATA       the manual
##
## A program links $(LDADD) unless it has an _LDADD of its own. The headers of every dependency but
## libtorch are on the include path; configure gives the libraries as MPI_LIBS, HDF5_LIBS, FMT_LIBS,
## XXHASH_LIBS, LZF_LIBS, ZLIB_LIBS, CBLAS_LIBS, CUDA_LIBS, CUBLAS_LIBS, NCCL_LIBS and TORCH_LIBS.
## The conditionals are HAVE_CUDA, HAVE_CUBLAS, HAVE_NCCL, HAVE_LZF, HAVE_FORTRAN, HAVE_TORCH,
## HAVE_TORCH_PLUGIN, HAVE_TORCH_PLUGIN_CUDA and HAVE_PROGRAMS. What `make` builds beside the
## libraries goes under the last.

## There is no BUILT_SOURCES. With it, `all` starts a second make, which races with the other goals
## of `make -j all tests`.

ACLOCAL_AMFLAGS = -I m4

library_sources =
pkginclude_HEADERS =
bin_PROGRAMS =
noinst_PROGRAMS =
test_programs =
python_tests =
check_PROGRAMS = $(test_programs)
fuzz_programs =
EXTRA_PROGRAMS = $(fuzz_programs)
test_files =
dist_doc_DATA = README.md
lib_LTLIBRARIES =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
CLEANFILES =
EXTRA_DIST = autogen.sh pyproject.toml quickstart

## The build picks source files, so the code needs none of configure's macros.
DEFS =
AM_CPPFLAGS = -I$(srcdir)/include -I$(srcdir)/lib -I$(srcdir)/tests \
  $(MPI_CPPFLAGS) $(HDF5_CPPFLAGS) $(FMT_CPPFLAGS) $(XXHASH_CPPFLAGS) $(NCCL_CPPFLAGS) \
  $(CUDA_CPPFLAGS) $(CLI11_CPPFLAGS) $(JSON_CPPFLAGS) $(ZLIB_CPPFLAGS) $(CBLAS_CPPFLAGS) \
  $(LZF_CPPFLAGS) $(BOOST_TEST_CPPFLAGS)

## No fused multiply-adds, here or in nvcc: every instruction set and the GPU then give the same bits.
arithmetic_flags = -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd
## Options are aggregates, and leaving a member at its default is how they are meant to be used.
AM_CXXFLAGS = $(CXX_STANDARD) -pthread $(arithmetic_flags) $(WARNING_FLAGS) $(CLANG_FLAGS) \
  -Wno-missing-field-initializers $(SANITIZER_FLAGS) $(FUZZER_FLAGS)
AM_CFLAGS = -std=c99 -pedantic -pthread $(arithmetic_flags) $(WARNING_FLAGS) $(SANITIZER_FLAGS)
AM_FCFLAGS = $(MPI_FCFLAGS) $(FC_WARNING_FLAGS) $(SANITIZER_FLAGS)

## Installed programs find the library from their own place, wherever the tree is moved.
relative_path = $(shell realpath --canonicalize-missing --no-symlinks --relative-to='$(1)' '$(2)')
AM_LDFLAGS = -Wl,-rpath,'$$ORIGIN/$(call relative_path,$(bindir),$(libdir))'
LDADD = lib/liblockstep.la $(MPI_LIBS)

## A .cu file may be a source of any library or program.
SUFFIXES = .cu
## The library has one, in front of which go the kernels of every folder.
kernel_headers = $(filter %kernels.hpp,$(library_sources))
nvcc_v = $(nvcc_v_@AM_V@)
nvcc_v_ = $(nvcc_v_@AM_DEFAULT_V@)
nvcc_v_0 = @echo "  NVCC    " $@;
nvcc_compile = $(NVCC) $(CXX_STANDARD) --fmad=false --expt-relaxed-constexpr $(NVCC_ARCH_FLAGS) \
  $(NVCC_WARNING_FLAGS) --compiler-options=-fPIC,-fvisibility=hidden,-ffp-contract=off \
  $(if $(filter lib/%,$@),$(kernel_headers:%=--pre-include $(srcdir)/%)) \
  $(AM_CPPFLAGS) $(CPPFLAGS) $(NVCCFLAGS) -MD -MP -MT $@ -MF $*.cu.d

.cu.o:
	$(nvcc_v)$(MKDIR_P) $(@D) && $(nvcc_compile) -c -o $@ $<

## -prefer-non-pic keeps libtool from adding a bare -fPIC, which nvcc rejects.
.cu.lo:
	$(nvcc_v)$(MKDIR_P) $(@D) && $(LIBTOOL) $(AM_V_lt) --tag=CXX --tag=disable-static \
	  --mode=compile $(nvcc_compile) -prefer-non-pic -c -o $@ $<

cuda_depfiles = $(wildcard $(foreach top,lib tools examples tests, \
  $(top)/*.cu.d $(top)/*/*.cu.d $(top)/*/*/*.cu.d))
-include $(cuda_depfiles)
CLEANFILES += $(cuda_depfiles)

include include/local.mk
include lib/local.mk
include lib/package/local.mk
include lib/base/local.mk
include lib/device/local.mk
include lib/transport/local.mk
include lib/control/local.mk
include lib/trace/local.mk
include lib/team/local.mk
include lib/model/local.mk
include lib/reduce/local.mk
include lib/step/local.mk
include lib/optimizer/local.mk
include lib/data/local.mk
include lib/job/local.mk
include lib/checkpoint/local.mk
include lib/network/local.mk
include lib/bindings/local.mk
include lib/bindings/python/local.mk
include tools/local.mk
include examples/local.mk
include examples/train/local.mk
include tests/local.mk
include docs/local.mk
include docs/reference/local.mk

if !HAVE_PROGRAMS
$(if $(filter check tests install-tests,$(MAKECMDGOALS)), \
  $(error The tests need the programs. Run configure again, without --disable-programs))
endif

## A library records its prefix, and configure picks its sources: make would notice neither change.
$(lib_LTLIBRARIES) $(noinst_LTLIBRARIES) $(check_LTLIBRARIES): config.status
