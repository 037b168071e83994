# Compiles each folder of the library as one source file, which takes a third of the time. Copy it
# into a build tree as GNUmakefile, and make reads it in place of the Makefile.
unity_sources = $(filter %.cpp,$(library_sources))
unity_folders = $(sort $(foreach file,$(unity_sources),$(word 2,$(subst /, ,$(file)))))
override lib_libcore_la_OBJECTS = $(unity_folders:%=unity/%.lo) \
  $(patsubst %.cu,%.lo,$(filter %.cu,$(library_sources)))
# g++ takes the included sources for headers, where it warns of file-local types.
unity_flags = -Wno-unknown-warning-option -Wno-subobject-linkage

include Makefile
-include $(wildcard unity/*.d)

$(unity_folders:%=unity/%.cpp): unity/%.cpp: Makefile
	@mkdir -p unity && printf '#include "%s"\n' $(patsubst lib/%,%,$(filter lib/$*/%,$(unity_sources))) >$@.new
	@cmp -s $@.new $@ || cp $@.new $@

$(unity_folders:%=unity/%.lo): unity/%.lo: unity/%.cpp
	$(AM_V_CXX)$(LIBTOOL) $(AM_V_lt) --tag=CXX $(lib_libcore_la_LIBTOOLFLAGS) --mode=compile $(CXX) \
	  $(lib_libcore_la_CPPFLAGS) $(CPPFLAGS) $(lib_libcore_la_CXXFLAGS) $(CXXFLAGS) $(unity_flags) \
	  -MD -MP -MT $@ -MF unity/$*.d -c -o $@ $<
