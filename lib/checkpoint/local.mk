library_sources += \
  lib/checkpoint/catalog.cpp \
  lib/checkpoint/catalog.hpp \
  lib/checkpoint/checkpoint_file.cpp \
  lib/checkpoint/checkpoints.cpp \
  lib/checkpoint/conversion.cpp \
  lib/checkpoint/conversion.hpp \
  lib/checkpoint/damage.hpp \
  lib/checkpoint/datasets.cpp \
  lib/checkpoint/datasets.hpp \
  lib/checkpoint/draft.cpp \
  lib/checkpoint/draft.hpp \
  lib/checkpoint/file.cpp \
  lib/checkpoint/file.hpp \
  lib/checkpoint/folder.cpp \
  lib/checkpoint/folder.hpp \
  lib/checkpoint/format.cpp \
  lib/checkpoint/format.hpp \
  lib/checkpoint/hdf5.cpp \
  lib/checkpoint/hdf5.hpp \
  lib/checkpoint/inventory.cpp \
  lib/checkpoint/inventory.hpp \
  lib/checkpoint/layout.cpp \
  lib/checkpoint/layout.hpp \
  lib/checkpoint/load_parameters.cpp \
  lib/checkpoint/loader.cpp \
  lib/checkpoint/loader.hpp \
  lib/checkpoint/lzf.hpp \
  lib/checkpoint/matching.cpp \
  lib/checkpoint/matching.hpp \
  lib/checkpoint/packing.hpp \
  lib/checkpoint/pieces.cpp \
  lib/checkpoint/pieces.hpp \
  lib/checkpoint/plain_file.cpp \
  lib/checkpoint/plain_file.hpp \
  lib/checkpoint/reader.cpp \
  lib/checkpoint/reader.hpp \
  lib/checkpoint/report.cpp \
  lib/checkpoint/report.hpp \
  lib/checkpoint/restore.cpp \
  lib/checkpoint/restore.hpp \
  lib/checkpoint/saver.cpp \
  lib/checkpoint/saver.hpp \
  lib/checkpoint/shares.cpp \
  lib/checkpoint/shares.hpp \
  lib/checkpoint/source.hpp \
  lib/checkpoint/staging.cpp \
  lib/checkpoint/staging.hpp \
  lib/checkpoint/versions.cpp \
  lib/checkpoint/worker.cpp \
  lib/checkpoint/worker.hpp
if HAVE_LZF
library_sources += lib/checkpoint/lzf.cpp
else
library_sources += lib/checkpoint/no_lzf.cpp
endif
