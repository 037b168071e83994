# Usage: awk -f c_api.awk include/lockstep/c/*.h
#
# Writes the C API in Fortran, so that the two cannot differ. The module lockstep_constants_m gets
# the enumerations. The module lockstep_c_m gets the structs and functions, with c_ in place of
# lockstep_. Whatever holds an MPI_Comm is left to glue.c.
#
# The default integer may have 64 bits. So the constants are default integers, and a function that
# takes an int gets a wrapper that takes an integer of either width.

BEGIN {
  kind["int"] = "integer(c_int)"
  kind["int64_t"] = kind["uint64_t"] = "integer(c_int64_t)"
  kind["size_t"] = "integer(c_size_t)"
  kind["lockstep_stream"] = "integer(c_intptr_t)"
  kind["double"] = "real(c_double)"
  kind["bool"] = "logical(c_bool)"
  # C does not say whether a pointer is to one element or to many, so an argument's name does.
  array_names = "^(shape|groups|tensors|missing|fields|arrays|inputs|outputs|targets|.*counts|.*_gradients)$"
}

!/^#/ { text = text " " $0 }

END {
  gsub(/\/\*([^*]|\*+[^*\/])*\*+\/|const /, "", text)
  gsub(/const\*/, "*", text)
  each("typedef int [^;]*", "alias")
  each("typedef [a-z_]* [(][*][^;]*", "callback")
  print "module lockstep_constants_m\n  implicit none"
  each("enum [{][^}]*", "enumeration")
  print "end module\nmodule lockstep_c_m\n  use, intrinsic :: iso_c_binding\n  implicit none"
  each("typedef struct [a-z_]* [{][^}]*", "struct")
  print "  interface"
  each("LOCKSTEP_API [^;]*", "function")
  print "  end interface\ncontains\n  include \"to_c_int.inc\"\n" wrappers "end module"
}

# Splits each match of `pattern` into `word`, and translates it.
function each(pattern, what,    rest, found) {
  for (rest = text; match(rest, pattern);) {
    found = substr(rest, RSTART, RLENGTH)
    rest = substr(rest, RSTART + RLENGTH)
    if (found ~ /MPI_Comm/) continue
    gsub(/\(\*/, "callback ", found)
    gsub(/\)\([^)]*\)/, "", found)
    gsub(/[][(){},;*]/, " & ", found)
    words = split(found, word)
    if (what == "alias") add_alias()
    else if (what == "callback") kind[word[4]] = "type(c_funptr)"
    else if (what == "enumeration") print_enumeration()
    else if (what == "struct") print_struct()
    else print_function()
  }
}

function add_alias() {
  kind[word[3]] = kind["int"]
  if (word[4] == "[") extent[word[3]] = "(" word[5] ")"
}

function print_enumeration(    i) {
  for (i = 3; i <= words; i += 2) print "  integer, parameter :: " tolower(word[i]) " = " (i - 3) / 2
}

function print_struct(    i, type, pointer) {
  print "  type, bind(c) :: " short(word[3])
  for (i = 5; i <= words; i++) {
    if (word[i] == "*") pointer = 1
    else if (word[i] == ",") pointer = 0
    else if (word[i] == ";") pointer = type = ""
    else if (word[i + 1] !~ /[,;]/) type = word[i]
    else print "    " (pointer ? "type(c_ptr)" : kind[type]) " :: " word[i] extent[type]
  }
  print "  end type"
  kind[word[3]] = "type(" short(word[3]) ")"
}

function print_function(    i, name, result, type, stars, names, lines, passed, wrapped, line, callee) {
  for (i = 2; word[i + 1] != "("; i++) result = word[i] == "*" ? "type(c_ptr)" : kind[word[i]]
  name = word[i]
  for (i += 2; i < words; i++) {
    if (word[i] == "*") stars++
    else if (word[i] == ",") stars = 0
    else if (word[i + 1] !~ /[,)]/) type = word[i]
    else if (word[i] != "void") {
      line = argument(type, stars, word[i])
      lines = lines "      " line "\n"
      sub(/^integer\(c_int\), value/, "class(*), intent(in)", line)
      wrapped = wrapped "    " line "\n"
      names = names (names == "" ? "" : ", ") word[i]
      passed = passed (passed == "" ? "" : ", &\n        ") (line ~ /^class/ ? "to_c_int(" word[i] ")" : word[i])
    }
  }
  callee = (wrapped ~ /class/ ? "raw_" : "") short(name)
  # A function that gives the length of a string must be pure.
  print "    " (name ~ /last_message/ ? "pure " : "") result " function " callee "( &"
  print "        " names ") &\n        bind(c, name=\"" name "\")\n      import\n" lines "    end function"
  if (callee == short(name)) return
  wrappers = wrappers "  recursive " result " function " short(name) "( &\n      " names ") result(answer)\n"
  wrappers = wrappers wrapped "    answer = " callee "( &\n        " passed ")\n  end function\n"
}

function argument(type, stars, name) {
  if (type == "callback") return "type(c_funptr), value :: " name
  if (stars == 0) return kind[type] ", value :: " name
  if (stars > 1) return "type(c_ptr) :: " name
  if (type == "char") return "character(kind=c_char), intent(in) :: " name "(*)"
  # The indices of rows may be in device memory, and keys may be null.
  if (kind[type] == "" || name ~ /^(indices|keys)$/) return "type(c_ptr), value :: " name
  return kind[type] " :: " name (name ~ array_names ? "(*)" : "")
}

function short(name) { return "c_" substr(name, length("lockstep_") + 1) }
