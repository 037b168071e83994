library_sources += \
  lib/model/arena.hpp \
  lib/model/block.hpp \
  lib/model/drift.cpp \
  lib/model/drift.hpp \
  lib/model/drift_kernels.hpp \
  lib/model/frozen.cpp \
  lib/model/frozen.hpp \
  lib/model/layout.cpp \
  lib/model/layout.hpp \
  lib/model/model.cpp \
  lib/model/model.hpp \
  lib/model/model_state.cpp \
  lib/model/model_state.hpp \
  lib/model/replication.cpp \
  lib/model/replication.hpp \
  lib/model/snapshots.cpp \
  lib/model/statistics.hpp \
  lib/model/storage.cpp \
  lib/model/storage.hpp \
  lib/model/tensor.cpp \
  lib/model/tensor_spec.cpp \
  lib/model/tensor_spec.hpp
