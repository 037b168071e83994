#include "checkpoint/format/lzf.hpp"

namespace lockstep::detail::inline checkpoint {

bool register_lzf_filter() { return false; }

}  // namespace lockstep::detail::inline checkpoint
