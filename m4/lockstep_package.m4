# LOCKSTEP_TRY_LINK(CPPFLAGS, LIBS, PROLOGUE, BODY, [IF-LINKS], [IF-NOT])
# Never cached, because a second run of configure may be given other paths.
AC_DEFUN([LOCKSTEP_TRY_LINK], [
  lockstep_saved_CPPFLAGS=$CPPFLAGS lockstep_saved_LIBS=$LIBS
  CPPFLAGS="$CXX_STANDARD $1 $CPPFLAGS" LIBS="$2 $LIBS"
  AC_LINK_IFELSE([AC_LANG_PROGRAM([[$3]], [[$4]])], [lockstep_links=yes], [lockstep_links=no])
  CPPFLAGS=$lockstep_saved_CPPFLAGS LIBS=$lockstep_saved_LIBS
  AS_IF([test $lockstep_links = yes], [$5], [$6])
])

# LOCKSTEP_SYSTEM_INCLUDES(VARIABLE)
# Turns -I into -isystem, so that our warnings skip the headers of others. /usr/include is dropped:
# moving it ahead of the C++ library's folder breaks #include_next.
AC_DEFUN([LOCKSTEP_SYSTEM_INCLUDES], [
  lockstep_flags=
  for lockstep_flag in $[]$1; do
    AS_CASE([$lockstep_flag],
      [-I/usr/include | -I/usr/include/], [],
      [-I*], [lockstep_flags="$lockstep_flags -isystem ${lockstep_flag@%:@-I}"],
      [lockstep_flags="$lockstep_flags $lockstep_flag"])
  done
  $1=${lockstep_flags@%:@ }
])

# LOCKSTEP_FOLDER(OPTION, VARIABLE, FILE)
# Makes the folder that an option names absolute. It must hold FILE, or the compiler would go on to
# its own paths, and build with another copy than the one that was asked for.
AC_DEFUN([LOCKSTEP_FOLDER], [
  AS_IF([test -e "$[]$2/$3"], [$2=`cd "$[]$2" && pwd`],
    [lockstep_missing="$lockstep_missing
  $1=$[]$2: that folder has no $3"])
  LOCKSTEP_PLAIN_PATH([$1], [$[]$2])
])

# LOCKSTEP_PLAIN_PATH(OPTION, PATH, [REMEDY])
# Refuses now what would break libtool, or a run path, at the end of the build.
AC_DEFUN([LOCKSTEP_PLAIN_PATH], [
  AS_IF([printf '%s\n' "$2" | LC_ALL=C grep -q '[[][:space:]\"@%:@$&'\''()*,:;<>?\\`|[]]'],
    [AC_MSG_ERROR([$1=$2: libtool cannot take a path with spaces, commas, colons or
characters that are special to the shell. m4_default([$3], [Name a symbolic link to it.])])])
])

# LOCKSTEP_LIBRARY_FOLDER(PREFIX, FILE)
# Sets lockstep_libdir to where PREFIX keeps FILE, and lockstep_ldflags to what links and runs it.
AC_DEFUN([LOCKSTEP_LIBRARY_FOLDER], [
  for lockstep_libdir in "$1/lib64" "$1/lib/$host_cpu-linux-gnu" "$1/lib"; do
    ls "$lockstep_libdir"/$2 >/dev/null 2>&1 && break
  done
  lockstep_ldflags="-L$lockstep_libdir -Wl,-rpath,$lockstep_libdir"
])

# LOCKSTEP_MISSING(WHAT, DEBIAN-PACKAGE, OTHER-REMEDY)
# Notes a missing dependency, so that one run of configure names them all.
AC_DEFUN([LOCKSTEP_MISSING], [
  lockstep_missing="$lockstep_missing
  $1: install $2, or $3"
])

# LOCKSTEP_REQUIRE_ALL
AC_DEFUN([LOCKSTEP_REQUIRE_ALL], [
  AS_IF([test -n "$lockstep_missing"],
    [AC_MSG_ERROR([dependencies are missing (package names are Debian's):$lockstep_missing
config.log has the compiler's messages.])])
])

# LOCKSTEP_PKG_CONFIG(PREFIX, MODULE, DEFAULT-LIBS)
# Fills PREFIX_CPPFLAGS and PREFIX_LIBS, unless the user has set one of them.
AC_DEFUN([LOCKSTEP_PKG_CONFIG], [
  AS_IF([test -z "$[]$1_CPPFLAGS$[]$1_LIBS"], [
    PKG_CHECK_EXISTS([$2], [
      $1_CPPFLAGS=`$PKG_CONFIG --cflags $2`
      $1_LIBS=`$PKG_CONFIG --libs $2`
    ])
  ])
  : "${$1_LIBS:=$3}"
])

# LOCKSTEP_PACKAGE(PREFIX, MODULE, DEBIAN-PACKAGE, DEFAULT-LIBS, PROLOGUE, [BODY])
# A required library: from the user's variables, pkg-config, or the compiler's own paths.
AC_DEFUN([LOCKSTEP_PACKAGE], [
  AC_ARG_VAR([$1_CPPFLAGS], [preprocessor flags for $2, overriding pkg-config])
  AC_ARG_VAR([$1_LIBS], [linker flags for $2, overriding pkg-config])
  AC_MSG_CHECKING([for $2])
  LOCKSTEP_PKG_CONFIG([$1], [$2], [$4])
  LOCKSTEP_SYSTEM_INCLUDES([$1_CPPFLAGS])
  LOCKSTEP_TRY_LINK([$[]$1_CPPFLAGS], [$[]$1_LIBS], [$5], [$6], [],
    [LOCKSTEP_MISSING([$2], [$3], [set $1_CPPFLAGS and $1_LIBS])])
  AC_MSG_RESULT([$lockstep_links])
])
