// Every suite is collective. docs/performance.md says what each case measures.
#pragma once

#include "context.hpp"

namespace lockstep::bench {

void allreduce_suite(Context& context);
void update_suite(Context& context);
void gradients_suite(Context& context);
void step_suite(Context& context);
void replicate_suite(Context& context);
void sparse_suite(Context& context);
void checkpoint_suite(Context& context);
void field_suite(Context& context);
void reproducible_suite(Context& context);
void overlap_suite(Context& context);
void growth_suite(Context& context);
void trace_suite(Context& context);

}  // namespace lockstep::bench
