library_sources += \
  lib/device/device.cpp \
  lib/device/device.hpp \
  lib/device/gpu.hpp \
  lib/device/host/combine.cpp \
  lib/device/host/combine.hpp \
  lib/device/host/copy_past_cache.cpp \
  lib/device/host/copy_past_cache.hpp \
  lib/device/host/host_device.cpp \
  lib/device/host/host_kernels.cpp \
  lib/device/host/vectorised.hpp \
  lib/device/kernels.cpp \
  lib/device/kernels.hpp \
  lib/device/kernels/arrays.hpp \
  lib/device/kernels/compression.hpp \
  lib/device/kernels/gradients.hpp \
  lib/device/kernels/kernel.hpp \
  lib/device/kernels/ledger.hpp \
  lib/device/kernels/ledger_digits.hpp \
  lib/device/kernels/rows.hpp \
  lib/device/kernels/update.hpp \
  lib/device/kernels/update_rules.hpp \
  lib/device/memory.cpp \
  lib/device/memory.hpp \
  lib/device/numbers.hpp

if HAVE_CUDA
library_sources += \
  lib/device/cuda/check.hpp \
  lib/device/cuda/context.cpp \
  lib/device/cuda/context.hpp \
  lib/device/cuda/crew.cuh \
  lib/device/cuda/cuda_device.cpp \
  lib/device/cuda/cuda_kernels.cu \
  lib/device/cuda/cuda_kernels.hpp \
  lib/device/cuda/inventory.cpp
else
library_sources += lib/device/cuda/no_cuda.cpp
endif
