library_sources += \
  lib/data/batch_cut.hpp \
  lib/data/batch_sampler.cpp \
  lib/data/batch_sampler.hpp \
  lib/data/host_data.cpp \
  lib/data/host_data.hpp \
  lib/data/moments.cpp \
  lib/data/moments.hpp \
  lib/data/normalise_kernels.hpp \
  lib/data/permutation.hpp \
  lib/data/reservoir.cpp \
  lib/data/sample_order.cpp \
  lib/data/sample_order.hpp \
  lib/data/sampler.cpp \
  lib/data/sampler_check.cpp \
  lib/data/sampler_check.hpp \
  lib/data/statistics.cpp
