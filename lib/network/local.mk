library_sources += \
  lib/network/engine.hpp \
  lib/network/network.cpp \
  lib/network/open_engine.cpp \
  lib/network/open_engine.hpp

## The plug-in has its own copy of the little that it needs from the library, so that it also serves
## a program that has linked the static one.
if HAVE_TORCH_PLUGIN
lib_LTLIBRARIES += lib/liblockstep_torch.la
lib_liblockstep_torch_la_SOURCES = \
  lib/base/error.cpp \
  lib/base/shape.cpp \
  lib/network/torch/gpu.hpp \
  lib/network/torch/manifest.cpp \
  lib/network/torch/manifest.hpp \
  lib/network/torch/module.hpp \
  lib/network/torch/package_module.cpp \
  lib/network/torch/script_module.cpp \
  lib/network/torch/signature.cpp \
  lib/network/torch/signature.hpp \
  lib/network/torch/torch_engine.cpp
## libtorch brings the headers of another {fmt}, and no library for them.
lib_liblockstep_torch_la_CPPFLAGS = $(AM_CPPFLAGS) $(TORCH_CPPFLAGS) -DFMT_HEADER_ONLY
lib_liblockstep_torch_la_CXXFLAGS = $(AM_CXXFLAGS) -fvisibility=hidden -fvisibility-inlines-hidden
lib_liblockstep_torch_la_LIBTOOLFLAGS = --tag=disable-static
lib_liblockstep_torch_la_LDFLAGS = -module -avoid-version -shared $(CLANG_LIBRARY_FLAGS) \
  -Wl,--version-script=$(srcdir)/lib/network/torch/plugin.map
lib_liblockstep_torch_la_LIBADD = $(TORCH_LIBS)
if HAVE_TORCH_PLUGIN_CUDA
lib_liblockstep_torch_la_SOURCES += lib/network/torch/cuda/gpu.cpp
lib_liblockstep_torch_la_LIBADD += $(CUDA_LIBS)
else
lib_liblockstep_torch_la_SOURCES += lib/network/torch/cuda/no_cuda.cpp
endif
endif
EXTRA_DIST += lib/network/torch/plugin.map
