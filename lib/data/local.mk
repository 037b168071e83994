library_sources += \
  lib/data/dealer.cpp \
  lib/data/dealer.hpp \
  lib/data/permutation.hpp \
  lib/data/sampler.cpp
