library_sources += \
  lib/reduce/ordered_sum.cpp \
  lib/reduce/parcels.cpp \
  lib/reduce/parcels.hpp \
  lib/reduce/relay.cpp \
  lib/reduce/relay.hpp \
  lib/reduce/slice_sum.cpp \
  lib/reduce/slice_sum.hpp \
  lib/reduce/sum_tree.cpp \
  lib/reduce/sum_tree.hpp
