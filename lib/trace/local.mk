library_sources += \
  lib/trace/tracer.cpp \
  lib/trace/tracer.hpp
