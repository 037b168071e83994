bench_harness = \
  tools/bench/context.cpp \
  tools/bench/context.hpp \
  tools/bench/device.hpp \
  tools/bench/host_device.cpp \
  tools/bench/report.cpp \
  tools/bench/report.hpp
tools_lockstep_SOURCES += \
  $(bench_harness) \
  tools/bench/adamw_loop.cpp \
  tools/bench/adamw_loop.hpp \
  tools/bench/allreduce.cpp \
  tools/bench/bench.cpp \
  tools/bench/bench.hpp \
  tools/bench/checkpoint.cpp \
  tools/bench/field.cpp \
  tools/bench/gradients.cpp \
  tools/bench/growth.cpp \
  tools/bench/model.cpp \
  tools/bench/model.hpp \
  tools/bench/noise.cpp \
  tools/bench/noise.hpp \
  tools/bench/overlap.cpp \
  tools/bench/parallel_hdf5.cpp \
  tools/bench/parallel_hdf5.hpp \
  tools/bench/plain_mpi.cpp \
  tools/bench/plain_mpi.hpp \
  tools/bench/raw_nccl.hpp \
  tools/bench/replicate.cpp \
  tools/bench/reproducible.cpp \
  tools/bench/scratch.cpp \
  tools/bench/scratch.hpp \
  tools/bench/sparse.cpp \
  tools/bench/step.cpp \
  tools/bench/suites.hpp \
  tools/bench/update.cpp
if HAVE_CUDA
bench_harness += tools/bench/cuda/cuda_device.cu
else
bench_harness += tools/bench/cuda/no_cuda.cpp
endif
if HAVE_NCCL
tools_lockstep_SOURCES += tools/bench/cuda/raw_nccl.cpp
else
tools_lockstep_SOURCES += tools/bench/cuda/no_nccl.cpp
endif
tools_lockstep_LDADD += $(network_libs) $(NCCL_LIBS) $(HDF5_LIBS)

if HAVE_TORCH_PLUGIN
check_PROGRAMS += tools/lockstep-bench-network
tools_lockstep_bench_network_SOURCES = \
  $(bench_harness) \
  tools/bench/network/baseline.cpp \
  tools/bench/network/baseline.hpp \
  tools/bench/network/main.cpp
tools_lockstep_bench_network_LDADD = $(LDADD) $(FMT_LIBS) $(CUDA_LIBS) $(TORCH_LIBS)
tools/bench/network/baseline.$(OBJEXT): AM_CPPFLAGS += $(TORCH_CPPFLAGS)
endif

EXTRA_DIST += tools/bench/scripts/charts.py
test_files += \
  tools/bench/scripts/compare.py \
  tools/bench/scripts/networks.py \
  tools/bench/scripts/peer.py \
  tools/bench/scripts/peer_checkpoint.py \
  tools/bench/scripts/peer_suites.py \
  tools/bench/scripts/pytorch_steps.py \
  tools/bench/scripts/results.py \
  tools/bench/scripts/targets.py
