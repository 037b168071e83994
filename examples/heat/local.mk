check_PROGRAMS += examples/heat/heat
examples_heat_heat_SOURCES = examples/heat/heat.c
examples_heat_heat_LDADD = $(LDADD) $(HDF5_LIBS) -lstdc++ -lm
