## The reference of every public call. Doxygen reads the C and C++ headers through headers.py, and
## Fortran and Python as the pages that pages.py writes. Neither needs the library to be built.
EXTRA_DIST += \
  docs/reference/Doxyfile \
  docs/reference/cpp.dox \
  docs/reference/entries.py \
  docs/reference/facts.py \
  docs/reference/fortran_api.py \
  docs/reference/headers.py \
  docs/reference/index.md \
  docs/reference/pages.py \
  docs/reference/python_api.py \
  docs/reference/style.css
python_tests += tests/bindings/test_reference.py

DOXYGEN ?= doxygen
## configure's is "no" unless it has what the tests need.
reference_python = $(or $(filter-out no,$(PYTHON)),python3)

html-local:
	@command -v $(DOXYGEN) >/dev/null && \
	  $(reference_python) -c 'import functools; functools.cache' || { \
	  echo "make html needs Doxygen 1.9 and Python 3.9, or later ones. Install the packages" \
	    "doxygen and python3 from Debian, or doxygen and python from conda-forge." >&2; exit 1; }
	$(AM_V_at)rm -rf html && $(MKDIR_P) docs/reference
	$(AM_V_at)$(reference_python) -B $(srcdir)/docs/reference/pages.py $(srcdir) \
	  docs/reference/pages.dox
	$(AM_V_GEN)SOURCE='$(abs_srcdir)' VERSION='$(VERSION)' PYTHON='$(reference_python)' \
	  $(DOXYGEN) $(srcdir)/docs/reference/Doxyfile || { rm -rf html; exit 1; }

install-html-local: html-local
	rm -rf "$(DESTDIR)$(htmldir)/html"
	$(MKDIR_P) "$(DESTDIR)$(htmldir)"
	cp -R html "$(DESTDIR)$(htmldir)/html"
	chmod -R u=rwX,go=rX "$(DESTDIR)$(htmldir)/html"

uninstall-local: uninstall-reference
uninstall-reference:
	rm -rf "$(DESTDIR)$(htmldir)/html"

clean-local: clean-reference
clean-reference:
	rm -rf html docs/reference/pages.dox

.PHONY: uninstall-reference clean-reference
