library_sources += \
  lib/data/batch_sampler.cpp \
  lib/data/batch_sampler.hpp \
  lib/data/permutation.hpp \
  lib/data/sampler.cpp \
  lib/data/sampler_check.cpp \
  lib/data/sampler_check.hpp
