#include "checkpoint/format/lzf.hpp"

namespace lockstep::detail {

bool register_lzf_filter() { return false; }

}  // namespace lockstep::detail
