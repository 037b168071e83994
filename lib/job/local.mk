library_sources += \
  lib/job/dealer.cpp \
  lib/job/dealer.hpp \
  lib/job/permutation.hpp \
  lib/job/sampler.cpp \
  lib/job/signal_watch.cpp \
  lib/job/signal_watch.hpp \
  lib/job/stop.cpp
