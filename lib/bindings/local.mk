library_sources += \
  lib/bindings/c/call.cpp \
  lib/bindings/c/call.hpp \
  lib/bindings/c/checkpoint_file.cpp \
  lib/bindings/c/checkpoints.cpp \
  lib/bindings/c/exchange.cpp \
  lib/bindings/c/handles.hpp \
  lib/bindings/c/job.cpp \
  lib/bindings/c/lbfgs.cpp \
  lib/bindings/c/network.cpp \
  lib/bindings/c/optimizer.cpp \
  lib/bindings/c/replica.cpp \
  lib/bindings/c/rules.cpp \
  lib/bindings/c/rules.hpp \
  lib/bindings/c/samples.cpp \
  lib/bindings/c/snapshots.cpp \
  lib/bindings/c/team.cpp \
  lib/bindings/c/views.hpp

c_includedir = $(pkgincludedir)/c
torch_includedir = $(pkgincludedir)/torch
pkginclude_HEADERS += include/lockstep/lockstep.h include/lockstep/torch.hpp
c_include_HEADERS = \
  include/lockstep/c/checkpoint_file.h \
  include/lockstep/c/checkpoints.h \
  include/lockstep/c/exchange.h \
  include/lockstep/c/job.h \
  include/lockstep/c/lbfgs.h \
  include/lockstep/c/network.h \
  include/lockstep/c/optimizer.h \
  include/lockstep/c/replica.h \
  include/lockstep/c/samples.h \
  include/lockstep/c/schedule.h \
  include/lockstep/c/team.h \
  include/lockstep/c/types.h
torch_include_HEADERS = \
  include/lockstep/torch/device.hpp \
  include/lockstep/torch/intake.hpp \
  include/lockstep/torch/leaf_hooks.hpp \
  include/lockstep/torch/module_tensors.hpp \
  include/lockstep/torch/passes.hpp \
  include/lockstep/torch/placeholder.hpp \
  include/lockstep/torch/replica.hpp

## The adapter promises C++17, and clang cannot read libtorch 1.13 as C++20.
torch_cxxflags = $(AM_CXXFLAGS) -std=c++17

fortran_parts = \
  lib/bindings/fortran/array_lists.f90 \
  lib/bindings/fortran/arrays.f90 \
  lib/bindings/fortran/calls.f90 \
  lib/bindings/fortran/checkpoint_file.f90 \
  lib/bindings/fortran/checkpoints.f90 \
  lib/bindings/fortran/diagnostics.f90 \
  lib/bindings/fortran/grains.f90 \
  lib/bindings/fortran/job.f90 \
  lib/bindings/fortran/lbfgs.f90 \
  lib/bindings/fortran/network.f90 \
  lib/bindings/fortran/optimizer.f90 \
  lib/bindings/fortran/point.inc \
  lib/bindings/fortran/replica.f90 \
  lib/bindings/fortran/reservoir.f90 \
  lib/bindings/fortran/rules.f90 \
  lib/bindings/fortran/schedules.f90 \
  lib/bindings/fortran/snapshots.f90 \
  lib/bindings/fortran/statistics.f90 \
  lib/bindings/fortran/team.f90 \
  lib/bindings/fortran/team_parts.inc \
  lib/bindings/fortran/tensors.f90 \
  lib/bindings/fortran/to_c_int.inc
EXTRA_DIST += $(fortran_parts) lib/bindings/fortran/c_api.awk

## What a program that uses the module compiles with, and links.
fortran_flags = $(AM_FCFLAGS) $(FC_MODINC)lib/bindings/fortran
fortran_libs = lib/liblockstep_fortran.la lib/liblockstep.la $(MPI_FCLIBS)

if HAVE_FORTRAN
lib_LTLIBRARIES += lib/liblockstep_fortran.la
lib_liblockstep_fortran_la_SOURCES = lib/bindings/fortran/glue.c lib/bindings/fortran/lockstep.f90
lib_liblockstep_fortran_la_CPPFLAGS = $(AM_CPPFLAGS) -isystem $(dir $(descriptor_header))
lib_liblockstep_fortran_la_FCFLAGS = $(AM_FCFLAGS) -I$(srcdir)/lib/bindings/fortran \
  -I$(abs_builddir)/lib/bindings/fortran $(FC_MODOUT)$(abs_builddir)/lib/bindings/fortran
lib_liblockstep_fortran_la_LIBADD = lib/liblockstep.la $(MPI_FCLIBS) -lstdc++
## A new optional argument or bound procedure changes a module's binary interface, so this library has
## a version of its own. An older one keeps working beside it, since it uses only the C API.
lib_liblockstep_fortran_la_LDFLAGS = -version-info 1:0:0 -Wl,-rpath,'$$ORIGIN'
$(lib_liblockstep_fortran_la_OBJECTS): $(fortran_parts) lib/bindings/fortran/c_api.f90

lib/bindings/fortran/c_api.f90: lib/bindings/fortran/c_api.awk $(c_include_HEADERS)
	$(AM_V_GEN)$(MKDIR_P) $(@D) && $(AWK) -f $^ >$@.new && mv $@.new $@
CLEANFILES += lib/bindings/fortran/c_api.f90

## An array descriptor's layout is the Fortran compiler's. clang has flang's header under the same
## name, and the rest of gfortran's folder would hide clang's own headers.
descriptor_header = lib/bindings/fortran/compiler/ISO_Fortran_binding.h
descriptor_include = $(if $(FC_BINDING_HEADER),include "$(FC_BINDING_HEADER)",include_next <$(@F)>)
$(lib_liblockstep_fortran_la_OBJECTS): | $(descriptor_header)
$(descriptor_header): config.status
	$(AM_V_GEN)$(MKDIR_P) $(@D) && echo '#$(descriptor_include)' >$@
CLEANFILES += $(descriptor_header)

## Some compilers need the modules behind `lockstep` too.
fortran_modules = lockstep lockstep_c_m lockstep_constants_m \
  $(patsubst %.f90,lockstep_%_m,$(notdir $(filter %.f90,$(fortran_parts))))
nodist_fmod_DATA = $(fortran_modules:%=lib/bindings/fortran/%.$(FC_MODEXT))
$(nodist_fmod_DATA): lib/liblockstep_fortran.la ;
CLEANFILES += $(nodist_fmod_DATA)
endif

## The same module again, for programs whose default integer has 64 bits. Its own module files must
## come ahead of the others, and it assigns such integers to the C API's options.
if HAVE_FORTRAN_I8
i8_modules = lib/bindings/fortran/i8
lib_LTLIBRARIES += lib/liblockstep_fortran_i8.la
lib_liblockstep_fortran_i8_la_SOURCES = $(lib_liblockstep_fortran_la_SOURCES)
lib_liblockstep_fortran_i8_la_CPPFLAGS = $(lib_liblockstep_fortran_la_CPPFLAGS)
lib_liblockstep_fortran_i8_la_FCFLAGS = $(AM_FCFLAGS) $(FC_I8_FLAG) $(FC_NARROWING_FLAG) \
  -I$(abs_builddir)/$(i8_modules) -I$(srcdir)/lib/bindings/fortran \
  -I$(abs_builddir)/lib/bindings/fortran $(FC_MODOUT)$(abs_builddir)/$(i8_modules)
lib_liblockstep_fortran_i8_la_LIBADD = $(lib_liblockstep_fortran_la_LIBADD)
lib_liblockstep_fortran_i8_la_LDFLAGS = $(lib_liblockstep_fortran_la_LDFLAGS)
$(lib_liblockstep_fortran_i8_la_OBJECTS): $(fortran_parts) lib/bindings/fortran/c_api.f90 | \
  $(descriptor_header) $(i8_modules)
$(i8_modules):
	@$(MKDIR_P) $@

fmod_i8dir = $(fmoddir)/i8
nodist_fmod_i8_DATA = $(fortran_modules:%=$(i8_modules)/%.$(FC_MODEXT))
$(nodist_fmod_i8_DATA): lib/liblockstep_fortran_i8.la ;
CLEANFILES += $(nodist_fmod_i8_DATA)
endif
