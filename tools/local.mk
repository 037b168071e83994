if HAVE_PROGRAMS
bin_PROGRAMS += tools/lockstep
endif
tools_lockstep_SOURCES = \
  tools/array_text.hpp \
  tools/blame.cpp \
  tools/checkpoint_commands.cpp \
  tools/commands.hpp \
  tools/diff.cpp \
  tools/doctor/doctor.cpp \
  tools/doctor/doctor.hpp \
  tools/doctor/examine.cpp \
  tools/doctor/examine.hpp \
  tools/doctor/findings.cpp \
  tools/doctor/findings.hpp \
  tools/doctor/folder_trial.cpp \
  tools/doctor/folder_trial.hpp \
  tools/doctor/report.cpp \
  tools/doctor/report.hpp \
  tools/doctor/step_trial.cpp \
  tools/doctor/step_trial.hpp \
  tools/doctor/survey.cpp \
  tools/doctor/survey.hpp \
  tools/doctor/test_model.cpp \
  tools/doctor/test_model.hpp \
  tools/main.cpp \
  tools/rewind_command.cpp
tools_lockstep_LDADD = $(LDADD) $(FMT_LIBS)
include tools/bench/local.mk
