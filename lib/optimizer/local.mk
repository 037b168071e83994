library_sources += \
  lib/optimizer/groups.cpp \
  lib/optimizer/groups.hpp \
  lib/optimizer/late_reads.hpp \
  lib/optimizer/optimizer.cpp \
  lib/optimizer/optimizer_state.cpp \
  lib/optimizer/optimizer_state.hpp \
  lib/optimizer/rules/adagrad.hpp \
  lib/optimizer/rules/adam.hpp \
  lib/optimizer/rules/all.hpp \
  lib/optimizer/rules/amsgrad.hpp \
  lib/optimizer/rules/rule.cpp \
  lib/optimizer/rules/rule.hpp \
  lib/optimizer/rules/sgd.hpp \
  lib/optimizer/shard.cpp \
  lib/optimizer/shard.hpp \
  lib/optimizer/update_kernels.hpp
