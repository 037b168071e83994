library_sources += \
  lib/control/agreement.cpp \
  lib/control/agreement.hpp \
  lib/control/call_log.cpp \
  lib/control/call_log.hpp \
  lib/control/failure_board.cpp \
  lib/control/failure_board.hpp \
  lib/control/failure_report.cpp \
  lib/control/failure_report.hpp \
  lib/control/first_contact.cpp \
  lib/control/first_contact.hpp \
  lib/control/monitor.cpp \
  lib/control/monitor.hpp \
  lib/control/roll_call.cpp \
  lib/control/roll_call.hpp \
  lib/control/watchdog.cpp \
  lib/control/watchdog.hpp
