library_sources += \
  lib/optimizer/groups.cpp \
  lib/optimizer/groups.hpp \
  lib/optimizer/late_reads.hpp \
  lib/optimizer/optimizer.cpp \
  lib/optimizer/optimizer_state.cpp \
  lib/optimizer/optimizer_state.hpp \
  lib/optimizer/shard.cpp \
  lib/optimizer/shard.hpp
