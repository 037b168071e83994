library_sources += \
  lib/team/binding.cpp \
  lib/team/bootstrap.cpp \
  lib/team/bootstrap.hpp \
  lib/team/closing.cpp \
  lib/team/collectives.cpp \
  lib/team/collectives.hpp \
  lib/team/context_audit.cpp \
  lib/team/context_audit.hpp \
  lib/team/cores.cpp \
  lib/team/cores.hpp \
  lib/team/placement.cpp \
  lib/team/placement.hpp \
  lib/team/steps.hpp \
  lib/team/streams.cpp \
  lib/team/streams.hpp \
  lib/team/team.cpp \
  lib/team/team_collectives.cpp \
  lib/team/team_state.cpp \
  lib/team/team_state.hpp
