check_PROGRAMS += examples/muon/muon
examples_muon_muon_SOURCES = examples/muon/muon.cpp examples/muon/orthogonalise.hpp
examples_muon_muon_LDADD = $(LDADD) $(blas_libs)
