library_sources += \
  lib/bindings/python/glue.h \
  lib/bindings/python/interpreter.cpp \
  lib/bindings/python/mpi.cpp \
  lib/bindings/python/training.cpp

## The package is pure Python, so one copy serves every interpreter that has this folder on its path.
pythondir = $(pkglibdir)/python
EXTRA_DIST += lib/bindings/python/build_hook.py

if HAVE_SHARED
python_packagedir = $(pythondir)/lockstep
python_torchdir = $(python_packagedir)/torch
dist_python_package_DATA = \
  lib/bindings/python/lockstep/__init__.py \
  lib/bindings/python/lockstep/_declarations.py \
  lib/bindings/python/lockstep/_library.py \
  lib/bindings/python/lockstep/_lifetime.py \
  lib/bindings/python/lockstep/_process.py \
  lib/bindings/python/lockstep/_state.py \
  lib/bindings/python/lockstep/_tracked.py \
  lib/bindings/python/lockstep/arrays.py \
  lib/bindings/python/lockstep/checkpoints.py \
  lib/bindings/python/lockstep/errors.py \
  lib/bindings/python/lockstep/files.py \
  lib/bindings/python/lockstep/job.py \
  lib/bindings/python/lockstep/lbfgs.py \
  lib/bindings/python/lockstep/network.py \
  lib/bindings/python/lockstep/optimizer.py \
  lib/bindings/python/lockstep/replica.py \
  lib/bindings/python/lockstep/rules.py \
  lib/bindings/python/lockstep/sampler.py \
  lib/bindings/python/lockstep/samples.py \
  lib/bindings/python/lockstep/snapshots.py \
  lib/bindings/python/lockstep/team.py \
  lib/bindings/python/lockstep/tensors.py \
  lib/bindings/python/lockstep/py.typed
dist_python_torch_DATA = \
  lib/bindings/python/lockstep/torch/__init__.py \
  lib/bindings/python/lockstep/torch/_broadcast.py \
  lib/bindings/python/lockstep/torch/_builder.py \
  lib/bindings/python/lockstep/torch/_compiler.py \
  lib/bindings/python/lockstep/torch/_engine.py \
  lib/bindings/python/lockstep/torch/_extra_state.py \
  lib/bindings/python/lockstep/torch/_foreign.py \
  lib/bindings/python/lockstep/torch/_gradients.py \
  lib/bindings/python/lockstep/torch/_grain_loop.py \
  lib/bindings/python/lockstep/torch/_group_changes.py \
  lib/bindings/python/lockstep/torch/_joint_optimizer.py \
  lib/bindings/python/lockstep/torch/_module.py \
  lib/bindings/python/lockstep/torch/_pass_loop.py \
  lib/bindings/python/lockstep/torch/_programs.py \
  lib/bindings/python/lockstep/torch/_reduction.py \
  lib/bindings/python/lockstep/torch/_tracer.py \
  lib/bindings/python/lockstep/torch/checkpoints.py \
  lib/bindings/python/lockstep/torch/data_parallel.py \
  lib/bindings/python/lockstep/torch/optimizers.py \
  lib/bindings/python/lockstep/torch/package.py \
  lib/bindings/python/lockstep/torch/process_group.py \
  lib/bindings/python/lockstep/torch/sampler.py \
  lib/bindings/python/lockstep/torch/sharded.py \
  lib/bindings/python/lockstep/torch/snapshots.py \
  lib/bindings/python/lockstep/torch/team.py \
  lib/bindings/python/lockstep/torch/weights.py

## The package reads the C API's declarations, and the way from its own folder to the library.
nodist_python_package_DATA = lib/bindings/python/declarations.h
CLEANFILES += $(nodist_python_package_DATA)
library_file = $$(sed -n "s/^dlname='\(.*\)'/\1/p" lib/liblockstep.la)

lib/bindings/python/declarations.h: $(c_include_HEADERS) lib/bindings/python/glue.h
	$(AM_V_GEN)$(MKDIR_P) $(@D) && cat $^ >$@

## The way is written last, because `make install pythondir=DIR` changes it.
installed_package = $(DESTDIR)$(python_packagedir)
install-data-hook:
	echo "$(call relative_path,$(python_packagedir),$(libdir))/$(library_file)" \
	  >"$(installed_package)/library_path"
	chmod 644 "$(installed_package)/library_path"

## Python would import a folder that is left behind as an empty package.
uninstall-hook:
	rm -rf "$(installed_package)/library_path" "$(installed_package)/__pycache__" \
	  "$(installed_package)/torch/__pycache__"
	-rmdir "$(installed_package)/torch" "$(installed_package)" 2>/dev/null

## What build_hook.py adds to the package's sources in a wheel.
wheel-files: lib/liblockstep.la lib/bindings/python/declarations.h
	$(AM_V_GEN)rm -rf $@ && mkdir $@ && \
	  cp "lib/.libs/$(library_file)" lib/bindings/python/declarations.h $@ && \
	  echo "$(library_file)" >$@/library_path

## With python/ on its path, Python uses the build tree's library and the source tree's package.
noinst_DATA = python/lockstep/library_path
python/lockstep/library_path: lib/liblockstep.la lib/bindings/python/declarations.h Makefile
	$(AM_V_GEN)rm -rf python && $(MKDIR_P) $(@D) && \
	  ln -s $(addprefix '$(abs_srcdir)'/,$(dist_python_package_DATA) lib/bindings/python/lockstep/torch) \
	    ../../lib/bindings/python/declarations.h $(@D) && \
	  echo "../../lib/.libs/$(library_file)" >$@
else
wheel-files:
	@echo "The Python package needs the shared library. Do not pass --disable-shared." >&2; exit 1
endif
.PHONY: wheel-files

clean-local:
	rm -rf python wheel-files
