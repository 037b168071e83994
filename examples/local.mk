if HAVE_PROGRAMS
noinst_PROGRAMS += examples/minimal
endif
examples_minimal_SOURCES = examples/minimal.cpp
include examples/blas/local.mk
include examples/heat/local.mk
include examples/inversion/local.mk
include examples/in_situ/local.mk
include examples/torch/local.mk
include examples/actor_learner/local.mk
include examples/embedding/local.mk
include examples/muon/local.mk
