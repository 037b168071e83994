#include "lzf.hpp"

namespace train {

void register_lzf_filter() {}

}  // namespace train
