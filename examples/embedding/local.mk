check_PROGRAMS += examples/embedding/embedding
examples_embedding_embedding_SOURCES = examples/embedding/bags.hpp examples/embedding/embedding.cpp
if HAVE_CUDA
examples_embedding_embedding_SOURCES += examples/embedding/bags_cuda.cu
else
examples_embedding_embedding_SOURCES += examples/embedding/bags_no_cuda.cpp
endif
examples_embedding_embedding_LDADD = $(LDADD) $(CUDA_LIBS)
