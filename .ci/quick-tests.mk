# Compiles the tests' own sources unoptimised, and their common headers only once, which takes a
# third of the time. The library keeps its flags. Include it from a GNUmakefile, after the Makefile.
test_flags := $(filter-out -O% --include=%,$(CXXFLAGS)) -O0
boost_objects := $(foreach program,$(subst /,_,$(test_programs)),$($(program)_OBJECTS))
boost_objects := $(filter tests/%,$(boost_objects))

tests/%.o: override CXXFLAGS = $(test_flags)
$(boost_objects): override CXXFLAGS = $(test_flags) --include=tests/precompiled.hpp
$(boost_objects): | tests/precompiled.hpp.gch

tests/precompiled.hpp.gch: override CXXFLAGS = $(test_flags)
tests/precompiled.hpp.gch: $(srcdir)/.ci/precompiled.hpp Makefile
	@mkdir -p tests && cp -p $< tests
	$(AM_V_CXX)CCACHE_DISABLE=1 $(CXXCOMPILE) $(if $(findstring clang,$(CXX)),-fpch-instantiate-templates) \
	  tests/precompiled.hpp -o $@
