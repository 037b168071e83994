if HAVE_PROGRAMS
noinst_LTLIBRARIES += examples/blas/libcontrol.la
endif
examples_blas_libcontrol_la_SOURCES = examples/blas/blas.hpp
if HAVE_OPENBLAS
examples_blas_libcontrol_la_SOURCES += examples/blas/openblas.cpp
else
examples_blas_libcontrol_la_SOURCES += examples/blas/other_blas.cpp
endif
examples_blas_libcontrol_la_LIBTOOLFLAGS = --tag=disable-static
examples_blas_libcontrol_la_LDFLAGS =

blas_libs = examples/blas/libcontrol.la $(CBLAS_LIBS)
