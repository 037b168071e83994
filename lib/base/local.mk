library_sources += \
  lib/base/access.hpp \
  lib/base/array_view.hpp \
  lib/base/blocking_calls.hpp \
  lib/base/clock.cpp \
  lib/base/clock.hpp \
  lib/base/error.cpp \
  lib/base/error.hpp \
  lib/base/floating_point.hpp \
  lib/base/hash.hpp \
  lib/base/hooks.hpp \
  lib/base/parse.cpp \
  lib/base/saveable.hpp \
  lib/base/settings.cpp \
  lib/base/settings.hpp \
  lib/base/shape.cpp \
  lib/base/shape.hpp \
  lib/base/task.hpp \
  lib/base/teardown.cpp \
  lib/base/teardown.hpp \
  lib/base/text.cpp \
  lib/base/text.hpp \
  lib/base/thread.cpp \
  lib/base/thread.hpp
