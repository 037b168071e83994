library_sources += \
  lib/transport/mpi/abort_job.cpp \
  lib/transport/mpi/abort_job.hpp \
  lib/transport/mpi/comm.cpp \
  lib/transport/mpi/comm.hpp \
  lib/transport/mpi/finalize_hook.cpp \
  lib/transport/mpi/finalize_hook.hpp \
  lib/transport/mpi/messages.cpp \
  lib/transport/mpi/messages.hpp \
  lib/transport/mpi/mpi_transport.cpp \
  lib/transport/mpi/mpi_transport.hpp \
  lib/transport/nccl/nccl_transport.hpp \
  lib/transport/shm/shared_memory.cpp \
  lib/transport/shm/shared_memory.hpp \
  lib/transport/shm/shm_transport.cpp \
  lib/transport/shm/shm_transport.hpp \
  lib/transport/staged/staged_transport.cpp \
  lib/transport/staged/staged_transport.hpp \
  lib/transport/transport.cpp \
  lib/transport/transport.hpp

if HAVE_NCCL
library_sources += \
  lib/transport/nccl/communicator.cpp \
  lib/transport/nccl/communicator.hpp \
  lib/transport/nccl/nccl_transport.cpp
else
library_sources += lib/transport/nccl/no_nccl.cpp
endif
