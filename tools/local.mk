bin_PROGRAMS += tools/lockstep
tools_lockstep_SOURCES = \
  tools/checkpoint_commands.cpp \
  tools/commands.hpp \
  tools/main.cpp
tools_lockstep_LDADD = $(LDADD) $(FMT_LIBS)
include tools/bench/local.mk
