check_LTLIBRARIES += tests/support/libmain.la
tests_support_libmain_la_SOURCES = \
  tests/support/main.cpp \
  tests/support/test.hpp \
  tests/support/watchdog.hpp
tests_support_libmain_la_LIBTOOLFLAGS = --tag=disable-static
tests_support_libmain_la_LDFLAGS =

check_LTLIBRARIES += tests/support/libfixtures.la
tests_support_libfixtures_la_SOURCES = \
  tests/support/array.cpp \
  tests/support/array.hpp \
  tests/support/checks.cpp \
  tests/support/checks.hpp \
  tests/support/dice.hpp \
  tests/support/gpu.hpp \
  tests/support/rounding.cpp \
  tests/support/rounding.hpp \
  tests/support/standard_error.cpp \
  tests/support/standard_error.hpp \
  tests/support/tensors.cpp \
  tests/support/tensors.hpp \
  tests/support/world.cpp \
  tests/support/world.hpp
if HAVE_CUDA
tests_support_libfixtures_la_SOURCES += tests/support/gpu_cuda.cu
else
tests_support_libfixtures_la_SOURCES += tests/support/gpu_none.cpp
endif
tests_support_libfixtures_la_LIBTOOLFLAGS = --tag=disable-static
tests_support_libfixtures_la_LDFLAGS =

test_libs = tests/support/libmain.la tests/support/libfixtures.la lib/libcore.la $(library_libs) \
  $(BOOST_TEST_LIBS)
fuzz_libs = lib/libcore.la $(library_libs) $(FUZZER_LIBS)

check_PROGRAMS += tests/support/sample_test
tests_support_sample_test_SOURCES = tests/support/sample_test.cpp
tests_support_sample_test_LDADD = $(test_libs)
python_tests += tests/support/test_runner.py

test_files += \
  tests/conftest.py \
  tests/pytest.ini \
  tests/support/__init__.py \
  tests/support/addresses.supp \
  tests/support/launch.py \
  tests/support/leaks.supp \
  tests/support/private-slurm \
  tests/support/runner.py \
  tests/support/share-gpu \
  tests/support/two-hosts

EXTRA_DIST += $(python_tests) $(test_files)

TESTS = $(test_programs) $(python_tests)
LOG_COMPILER = ./lockstep-test
AM_TESTS_ENVIRONMENT = export TEST_SKIP_STATUS=77;

## $(call write_runner,FOLDER OF THE SCRIPTS,FOLDER OF THE PROGRAMS,FOLDER OF THE COMMANDS,TESTS,
##   FOLDER OF THE PYTHON PACKAGE,FOLDER OF THE INSTALLED LIBRARIES)
write_runner = sed -e 's|@scripts[@]|$(1)|; s|@programs[@]|$(2)|; s|@commands[@]|$(3)|' \
  -e 's|@package[@]|$(strip $(5))|; s|@libraries[@]|$(strip $(6))|' \
  -e 's|@python[@]|$(PYTHON)|; s|@mpiexec[@]|$(MPIEXEC)|; s|@sanitizers[@]|$(SANITIZERS)|' \
  -e 's|@lzf[@]|$(HAVE_LZF)|; s|@tests[@]|$(strip $(4))|' $(srcdir)/tests/support/lockstep-test.in

check_SCRIPTS = lockstep-test
CLEANFILES += lockstep-test
EXTRA_DIST += tests/support/lockstep-test.in
lockstep-test: tests/support/lockstep-test.in Makefile
if !CAN_TEST
	@echo "The tests need$(TESTS_NEED). Install them, and run configure again." >&2; exit 1
endif
	$(AM_V_GEN)$(call write_runner,$(abs_srcdir),$$here,$$here/tools,$(TESTS),$$here/python) >$@ && \
	  chmod +x $@

## Builds the tests, and runs none.
.PHONY: tests
tests: all-am lockstep-test $(check_LTLIBRARIES) $(check_PROGRAMS)

## Builds and runs only the programs that declare `threads`, for a build with ThreadSanitizer.
sources_of = $(addprefix $(srcdir)/,$($(subst /,_,$(1))_SOURCES))
threaded_programs = $(foreach program,$(test_programs), \
  $(if $(shell grep -lz 'TEST_LAUNCHES([^)]*threads' $(call sources_of,$(program))),$(program)))
.PHONY: check-threads
check-threads: lockstep-test
	@$(MAKE) $(AM_MAKEFLAGS) $(threaded_programs)
	@./lockstep-test --threads $(THREAD_TEST_FLAGS) $(threaded_programs)

## Runs each fuzz target for a while, starting from the files in its folder NAME_seeds.
FUZZ_FLAGS = -max_total_time=10
CLEANFILES += $(fuzz_programs)
.PHONY: fuzz
fuzz: $(fuzz_programs)
	@$(srcdir)/tests/support/fuzz $(srcdir) '$(FUZZ_FLAGS)' $(fuzz_programs)
EXTRA_DIST += tests/support/fuzz tests/support/fuzzed-sources.txt

## Installs the tests beside the library, for a site to run on a compute node. The CUDA stand-in
## never ships, and the tests of installing need the build tree.
shipped = $(strip $(filter-out tests/stand_in/% tests/install/%,$(1)))
installed_tests = $$here/$(call relative_path,$(bindir),$(pkglibexecdir))
.PHONY: install-tests
install-tests: tests
	$(MAKE) $(AM_MAKEFLAGS) install
	@for file in $(call shipped,$(check_PROGRAMS)) $(filter examples/%,$(noinst_PROGRAMS)); do \
	  $(MKDIR_P) "$(DESTDIR)$(pkglibexecdir)/$${file%/*}" && \
	  $(LIBTOOL) --silent --mode=install $(INSTALL_PROGRAM) $$file \
	    "$(DESTDIR)$(pkglibexecdir)/$$file" || exit; \
	done
	@for file in $(call shipped,$(python_tests) $(test_files)); do \
	  $(MKDIR_P) "$(DESTDIR)$(pkglibexecdir)/$${file%/*}" && \
	  cp $(srcdir)/$$file "$(DESTDIR)$(pkglibexecdir)/$$file" || exit; \
	done
	$(MKDIR_P) "$(DESTDIR)$(bindir)"
	@$(call write_runner,$(installed_tests),$(installed_tests),$$here,$(call shipped,$(TESTS)), \
	  $$here/$(call relative_path,$(bindir),$(pythondir)), \
	  $$here/$(call relative_path,$(bindir),$(libdir))) >"$(DESTDIR)$(bindir)/lockstep-test"
	chmod 755 "$(DESTDIR)$(bindir)/lockstep-test"

uninstall-local:
	rm -rf "$(DESTDIR)$(pkglibexecdir)" "$(DESTDIR)$(bindir)/lockstep-test"
