## The network is a library of its own, because `lockstep bench step` times it too.
if HAVE_PROGRAMS
noinst_LTLIBRARIES += examples/train/libnetwork.la
endif
examples_train_libnetwork_la_SOURCES = \
  examples/train/blas_threads.cpp \
  examples/train/blas_threads.hpp \
  examples/train/cpu_network.cpp \
  examples/train/dataset.hpp \
  examples/train/layers.hpp \
  examples/train/narrow.hpp \
  examples/train/network.cpp \
  examples/train/network.hpp
if HAVE_CUBLAS
examples_train_libnetwork_la_SOURCES += \
  examples/train/cuda/cuda_network.cpp \
  examples/train/cuda/handles.hpp \
  examples/train/cuda/kernels.cu \
  examples/train/cuda/kernels.hpp
else
examples_train_libnetwork_la_SOURCES += examples/train/cuda/no_cuda.cpp
endif
examples_train_libnetwork_la_LIBTOOLFLAGS = --tag=disable-static
examples_train_libnetwork_la_LDFLAGS =

network_libs = examples/train/libnetwork.la $(blas_libs) $(CUBLAS_LIBS) $(CUDA_LIBS)

if HAVE_PROGRAMS
bin_PROGRAMS += examples/train/lockstep-train
endif
examples_train_lockstep_train_SOURCES = \
  examples/train/console.cpp \
  examples/train/console.hpp \
  examples/train/flags.hpp \
  examples/train/input/array.cpp \
  examples/train/input/array.hpp \
  examples/train/input/hdf5_file.cpp \
  examples/train/input/hdf5_file.hpp \
  examples/train/input/hdf5_handle.hpp \
  examples/train/input/hdf5_sources.cpp \
  examples/train/input/hdf5_sources.hpp \
  examples/train/input/idx.cpp \
  examples/train/input/idx.hpp \
  examples/train/input/load.cpp \
  examples/train/input/load.hpp \
  examples/train/input/lzf.hpp \
  examples/train/input/netcdf.cpp \
  examples/train/input/netcdf.hpp \
  examples/train/input/samples.cpp \
  examples/train/input/samples.hpp \
  examples/train/main.cpp \
  examples/train/options.cpp \
  examples/train/options.hpp \
  examples/train/training.cpp \
  examples/train/training.hpp
if HAVE_LZF
examples_train_lockstep_train_SOURCES += examples/train/input/lzf.cpp
else
examples_train_lockstep_train_SOURCES += examples/train/input/no_lzf.cpp
endif
examples_train_lockstep_train_LDADD = $(network_libs) $(LDADD) $(HDF5_LIBS) $(LZF_LIBS) \
  $(ZLIB_LIBS) $(FMT_LIBS)
