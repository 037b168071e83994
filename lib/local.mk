## The sources are compiled once, into libcore. The shared and the static library are both made from
## it, and the tests link it directly, to reach what the shared library hides.
noinst_LTLIBRARIES += lib/libcore.la
lib_libcore_la_SOURCES = $(library_sources)
lib_libcore_la_CPPFLAGS = $(AM_CPPFLAGS) -DLOCKSTEP_VERSION='"$(PACKAGE_VERSION)"'
lib_libcore_la_CXXFLAGS = $(AM_CXXFLAGS) -fvisibility=hidden -fvisibility-inlines-hidden
lib_libcore_la_LIBTOOLFLAGS = --tag=disable-static
lib_libcore_la_LDFLAGS =

library_libs = $(HDF5_LIBS) $(LZF_LIBS) $(FMT_LIBS) $(XXHASH_LIBS) $(NCCL_LIBS) $(CUDA_LIBS) \
  $(MPI_LIBS) -lpthread -ldl

lib_LTLIBRARIES += lib/liblockstep.la
lib_liblockstep_la_SOURCES =
## Never compiled: it makes Automake link as C++.
nodist_EXTRA_lib_liblockstep_la_SOURCES = lib/link_as.cpp
lib_liblockstep_la_LIBADD = lib/libcore.la $(library_libs)
## The library registers exit handlers, so it must stay loaded after a dlclose. It finds its
## plug-in through the run path.
lib_liblockstep_la_LDFLAGS = -version-info $(ABI_VERSION) -Wl,-z,nodelete -Wl,-rpath,'$$ORIGIN' \
  -Wl,--version-script=$(srcdir)/lib/lockstep.map $(CLANG_LIBRARY_FLAGS)
EXTRA_lib_liblockstep_la_DEPENDENCIES = lib/lockstep.map
EXTRA_DIST += lib/lockstep.map
