library_sources += \
  lib/step/grains.cpp \
  lib/step/grains.hpp \
  lib/step/judge.cpp \
  lib/step/judge.hpp \
  lib/step/readiness.cpp \
  lib/step/readiness.hpp \
  lib/step/replica.cpp \
  lib/step/replica_state.cpp \
  lib/step/replica_state.hpp \
  lib/step/verdict_kernels.hpp
