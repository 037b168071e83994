## What other builds read to find Lockstep. Every path in these files starts from the file's own
## folder, so an installed tree can be moved.
pkgconfigdir = $(libdir)/pkgconfig
cmakedir = $(libdir)/cmake/lockstep
fmoddir = $(pkglibdir)/fortran

nodist_pkgconfig_DATA = lib/package/lockstep.pc
if HAVE_FORTRAN
nodist_pkgconfig_DATA += lib/package/lockstep-fortran.pc
endif
if HAVE_FORTRAN_I8
nodist_pkgconfig_DATA += lib/package/lockstep-fortran-i8.pc
endif
nodist_cmake_DATA = lib/package/lockstep-config.cmake lib/package/lockstep-config-version.cmake

package_files = lockstep-config-version.cmake lockstep-config.cmake lockstep-fortran.pc lockstep.pc
CLEANFILES += $(package_files:%=lib/package/%)
EXTRA_DIST += $(package_files:%=lib/package/%.in) lib/package/run-paths.sed

link_flags = $(strip $(shell echo '$(1)' | sed -E -f $(srcdir)/lib/package/run-paths.sed))
run_path_flag = -Wl,-rpath,%
## nvcc takes no -Wl, so these choices of MPI's wrapper are left to the program's own linker.
linker_choices = -Wl,--enable-new-dtags -Wl,--disable-new-dtags -Wl,--allow-shlib-undefined
mpi_link_flags = $(call link_flags,$(MPI_LIBS))
mpi_run_paths = $(patsubst $(run_path_flag),:%,$(filter $(run_path_flag),$(mpi_link_flags)))

## A test sets this, to see the files that other flags would give.
package_folder = lib/package
$(package_files:%=$(package_folder)/%): $(package_folder)/%: lib/package/%.in Makefile
	$(AM_V_GEN)$(MKDIR_P) $(@D) && sed \
	  -e 's|@version[@]|$(PACKAGE_VERSION)|' \
	  -e 's|@includedir[@]|$(call relative_path,$(libdir),$(includedir))|' \
	  -e 's|@fmoddir[@]|$(call relative_path,$(libdir),$(fmoddir))|' \
	  -e 's|@mpi_cppflags[@]|$(strip $(MPI_PUBLIC_CPPFLAGS))|' \
	  -e 's|@mpi_libs[@]|$(mpi_link_flags)|' \
	  -e 's|@mpi_run_paths[@]|$(subst $() ,,$(mpi_run_paths))|' \
	  -e 's|@mpi_libs_without_run_paths[@]|$(filter-out $(run_path_flag) $(linker_choices),$(mpi_link_flags))|' \
	  -e 's|@mpi_fcflags[@]|$(strip $(MPI_FCFLAGS))|' \
	  -e 's|@mpi_fclibs[@]|$(call link_flags,$(MPI_FCLIBS))|' \
	  -e 's|@private_libs[@]|$(call link_flags,$(library_libs) $(LIBS)) -lstdc++ -lm|' $< >$@

CLEANFILES += lib/package/lockstep-fortran-i8.pc
lib/package/lockstep-fortran-i8.pc: lib/package/lockstep-fortran.pc
	$(AM_V_GEN)sed -e 's|^fmoddir=.*|&/i8|; s|lockstep_fortran|&_i8|' \
	  -e 's|^Description:.*|&, for a default integer of 64 bits|' $< >$@
