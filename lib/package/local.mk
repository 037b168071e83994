## What other builds read to find Lockstep. Every path in these files starts from the file's own
## folder, so an installed tree can be moved.
pkgconfigdir = $(libdir)/pkgconfig
cmakedir = $(libdir)/cmake/lockstep
fmoddir = $(pkglibdir)/fortran

nodist_pkgconfig_DATA = lib/package/lockstep.pc
if HAVE_FORTRAN
nodist_pkgconfig_DATA += lib/package/lockstep-fortran.pc
endif
nodist_cmake_DATA = lib/package/lockstep-config.cmake lib/package/lockstep-config-version.cmake

package_files = \
  lib/package/lockstep-config-version.cmake \
  lib/package/lockstep-config.cmake \
  lib/package/lockstep-fortran.pc \
  lib/package/lockstep.pc
CLEANFILES += $(package_files)
EXTRA_DIST += $(package_files:=.in)

$(package_files): %: %.in Makefile
	$(AM_V_GEN)$(MKDIR_P) $(@D) && sed \
	  -e 's|@version[@]|$(PACKAGE_VERSION)|' \
	  -e 's|@includedir[@]|$(call relative_path,$(libdir),$(includedir))|' \
	  -e 's|@fmoddir[@]|$(call relative_path,$(libdir),$(fmoddir))|' \
	  -e 's|@mpi_cppflags[@]|$(strip $(MPI_PUBLIC_CPPFLAGS))|' \
	  -e 's|@mpi_libs[@]|$(strip $(MPI_LIBS))|' \
	  -e 's|@mpi_fcflags[@]|$(strip $(MPI_FCFLAGS))|' \
	  -e 's|@mpi_fclibs[@]|$(strip $(MPI_FCLIBS))|' \
	  -e 's|@private_libs[@]|$(strip $(library_libs) $(LIBS)) -lstdc++ -lm|' $< >$@
