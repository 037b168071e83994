library_sources += \
  lib/device/addend.hpp \
  lib/device/array_kernels.hpp \
  lib/device/device.cpp \
  lib/device/device.hpp \
  lib/device/gpu.hpp \
  lib/device/host/combine.cpp \
  lib/device/host/combine.hpp \
  lib/device/host/copy_past_cache.cpp \
  lib/device/host/copy_past_cache.hpp \
  lib/device/host/host_device.cpp \
  lib/device/host/host_launcher.cpp \
  lib/device/host/host_launcher.hpp \
  lib/device/host/host_memory.hpp \
  lib/device/host/thread_group.hpp \
  lib/device/host/thread_pool.cpp \
  lib/device/host/thread_pool.hpp \
  lib/device/host/vectorised.hpp \
  lib/device/kernel.hpp \
  lib/device/key_groups.hpp \
  lib/device/launcher.cpp \
  lib/device/launcher.hpp \
  lib/device/memory.cpp \
  lib/device/memory.hpp \
  lib/device/numbers.hpp

if HAVE_CUDA
library_sources += \
  lib/device/cuda/check.hpp \
  lib/device/cuda/context.cpp \
  lib/device/cuda/context.hpp \
  lib/device/cuda/cuda_device.cpp \
  lib/device/cuda/cuda_launcher.cu \
  lib/device/cuda/cuda_launcher.hpp \
  lib/device/cuda/entry.cuh \
  lib/device/cuda/inventory.cpp \
  lib/device/cuda/thread_group.cuh
else
library_sources += lib/device/cuda/no_cuda.cpp
endif
