if HAVE_FORTRAN
check_LTLIBRARIES += examples/in_situ/libburgers.la
examples_in_situ_libburgers_la_SOURCES = examples/in_situ/burgers.f90
examples_in_situ_libburgers_la_FCFLAGS = $(AM_FCFLAGS) $(FC_MODOUT)$(abs_builddir)/examples/in_situ
CLEANFILES += examples/in_situ/burgers.$(FC_MODEXT)

check_PROGRAMS += examples/in_situ/plain-solver examples/in_situ/in-situ
examples_in_situ_plain_solver_SOURCES = examples/in_situ/plain.f90
examples_in_situ_plain_solver_FCFLAGS = $(AM_FCFLAGS) $(FC_MODINC)examples/in_situ
examples_in_situ_plain_solver_LDADD = examples/in_situ/libburgers.la $(MPI_FCLIBS)
examples_in_situ_in_situ_SOURCES = examples/in_situ/in_situ.f90
examples_in_situ_in_situ_FCFLAGS = $(fortran_flags) $(FC_MODINC)examples/in_situ
examples_in_situ_in_situ_LDADD = examples/in_situ/libburgers.la $(fortran_libs)
$(examples_in_situ_plain_solver_OBJECTS) $(examples_in_situ_in_situ_OBJECTS): \
  examples/in_situ/libburgers.la lib/liblockstep_fortran.la
endif
test_files += examples/in_situ/closure.py examples/in_situ/in_situ.f90 examples/in_situ/plain.f90
