library_sources += \
  lib/team/agreement.cpp \
  lib/team/binding.cpp \
  lib/team/bootstrap.cpp \
  lib/team/bootstrap.hpp \
  lib/team/call_log.cpp \
  lib/team/call_log.hpp \
  lib/team/monitor.cpp \
  lib/team/monitor.hpp \
  lib/team/ordered_sum.cpp \
  lib/team/placement.cpp \
  lib/team/placement.hpp \
  lib/team/relay.cpp \
  lib/team/relay.hpp \
  lib/team/roll_call.cpp \
  lib/team/roll_call.hpp \
  lib/team/slice_sum.cpp \
  lib/team/slice_sum.hpp \
  lib/team/step_order.hpp \
  lib/team/sum_tree.cpp \
  lib/team/sum_tree.hpp \
  lib/team/team.cpp \
  lib/team/team_state.cpp \
  lib/team/team_state.hpp \
  lib/team/tracer.cpp \
  lib/team/tracer.hpp \
  lib/team/watchdog.cpp \
  lib/team/watchdog.hpp
