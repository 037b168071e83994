if HAVE_FORTRAN
check_PROGRAMS += examples/inversion/inversion
examples_inversion_inversion_SOURCES = examples/inversion/inversion.f90 examples/inversion/waves.f90
examples_inversion_inversion_FCFLAGS = $(fortran_flags) $(FC_MODOUT)$(abs_builddir)/examples/inversion
examples_inversion_inversion_LDADD = $(fortran_libs)
examples/inversion/inversion-inversion.$(OBJEXT): \
  examples/inversion/inversion-waves.$(OBJEXT) lib/liblockstep_fortran.la
CLEANFILES += examples/inversion/waves.$(FC_MODEXT)
endif
