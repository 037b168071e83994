bin_PROGRAMS += tools/lockstep
tools_lockstep_SOURCES = \
  tools/checkpoint_commands.cpp \
  tools/commands.hpp \
  tools/doctor/doctor.cpp \
  tools/doctor/examine.cpp \
  tools/doctor/examine.hpp \
  tools/doctor/findings.cpp \
  tools/doctor/findings.hpp \
  tools/doctor/survey.cpp \
  tools/doctor/survey.hpp \
  tools/main.cpp
tools_lockstep_LDADD = $(LDADD) $(FMT_LIBS)
include tools/bench/local.mk
