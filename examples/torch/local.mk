if HAVE_TORCH
check_PROGRAMS += examples/torch/torch-train
examples_torch_torch_train_SOURCES = examples/torch/train.cpp
examples_torch_torch_train_CPPFLAGS = $(AM_CPPFLAGS) $(TORCH_CPPFLAGS)
examples_torch_torch_train_CXXFLAGS = $(torch_cxxflags)
examples_torch_torch_train_LDADD = $(LDADD) $(TORCH_LIBS)
endif
test_files += examples/torch/ddp.py
