library_sources += \
  lib/checkpoint/checkpoint_file.cpp \
  lib/checkpoint/checkpoints.cpp \
  lib/checkpoint/folder.cpp \
  lib/checkpoint/folder.hpp \
  lib/checkpoint/format/damage.hpp \
  lib/checkpoint/format/datasets.cpp \
  lib/checkpoint/format/datasets.hpp \
  lib/checkpoint/format/file.cpp \
  lib/checkpoint/format/file.hpp \
  lib/checkpoint/format/format.cpp \
  lib/checkpoint/format/format.hpp \
  lib/checkpoint/format/hdf5.cpp \
  lib/checkpoint/format/hdf5.hpp \
  lib/checkpoint/format/layout.cpp \
  lib/checkpoint/format/layout.hpp \
  lib/checkpoint/format/lzf.hpp \
  lib/checkpoint/format/metadata.cpp \
  lib/checkpoint/format/metadata.hpp \
  lib/checkpoint/format/packing.hpp \
  lib/checkpoint/format/partition.cpp \
  lib/checkpoint/format/partition.hpp \
  lib/checkpoint/format/plain_file.cpp \
  lib/checkpoint/format/plain_file.hpp \
  lib/checkpoint/format/reader.cpp \
  lib/checkpoint/format/reader.hpp \
  lib/checkpoint/format/source.hpp \
  lib/checkpoint/registry.cpp \
  lib/checkpoint/registry.hpp \
  lib/checkpoint/restore/conversion.cpp \
  lib/checkpoint/restore/conversion.hpp \
  lib/checkpoint/restore/load_parameters.cpp \
  lib/checkpoint/restore/loader.cpp \
  lib/checkpoint/restore/loader.hpp \
  lib/checkpoint/restore/matching.cpp \
  lib/checkpoint/restore/matching.hpp \
  lib/checkpoint/restore/restore.cpp \
  lib/checkpoint/restore/restore.hpp \
  lib/checkpoint/save/saver.cpp \
  lib/checkpoint/save/saver.hpp \
  lib/checkpoint/save/staging.cpp \
  lib/checkpoint/save/staging.hpp \
  lib/checkpoint/save/worker.cpp \
  lib/checkpoint/save/worker.hpp \
  lib/checkpoint/save/write_plan.cpp \
  lib/checkpoint/save/write_plan.hpp \
  lib/checkpoint/save/write_results.cpp \
  lib/checkpoint/save/write_results.hpp \
  lib/checkpoint/save/writer.cpp \
  lib/checkpoint/save/writer.hpp \
  lib/checkpoint/versions.cpp
if HAVE_LZF
library_sources += lib/checkpoint/format/lzf.cpp
else
library_sources += lib/checkpoint/format/no_lzf.cpp
endif
