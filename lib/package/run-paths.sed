# Rewrites every spelling of a run path as the one word -Wl,-rpath,DIR. Build tools drop repeated
# words, so "-Wl,-rpath -Wl,A -Wl,-rpath -Wl,B" would reach the linker with B as an input file.
s/-Xlinker +/-Wl,/g
s/(-Wl,--?rpath-link) +-Wl,/\1,/g
:again
s/-Wl,(--?rpath|-R)( +-Wl,|=)/-Wl,-rpath,/
s/-Wl,(--rpath|-R),/-Wl,-rpath,/
s/(-Wl,-rpath,[^, ]+),/\1 -Wl,/
t again
