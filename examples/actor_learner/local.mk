check_PROGRAMS += examples/actor_learner/actor_learner
examples_actor_learner_actor_learner_SOURCES = \
  examples/actor_learner/actor_learner.cpp \
  examples/actor_learner/actor_stream.hpp \
  examples/actor_learner/mailbox.hpp
if HAVE_CUDA
examples_actor_learner_actor_learner_SOURCES += examples/actor_learner/actor_stream_cuda.cpp
else
examples_actor_learner_actor_learner_SOURCES += examples/actor_learner/actor_stream_no_cuda.cpp
endif
examples_actor_learner_actor_learner_LDADD = $(LDADD) $(CUDA_LIBS)
