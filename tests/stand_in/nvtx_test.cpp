// Stands in for Nsight, through the hook by which NVTX lets a program link a tool in.
#include <nvtx3/nvToolsExt.h>

#include "stand_in/fixtures.hpp"

namespace {

/// This thread's ranges, as "outer(inner())".
thread_local std::string nvtx_ranges;

int push_range(const char* name) {
  nvtx_ranges += std::string(name) + "(";
  return 0;
}

int pop_range() {
  nvtx_ranges += ")";
  return 0;
}

int attach_tool(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push_range);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop_range);
  return 1;
}

// NVTX declares the hook weak, and reads it at its first call.
[[maybe_unused]] const bool attached = (InitializeInjectionNvtx2_fnptr = attach_tool) != nullptr;

}  // namespace

namespace lockstep::stand_in {

BOOST_FIXTURE_TEST_CASE(nsight_sees_nested_ranges_without_a_trace, FreshMachine) {
  Team team(MPI_COMM_SELF);
  Replica model(team, {parameter("w", f32, {4})});
  Optimizer optimizer(model, SGD{});
  nvtx_ranges.clear();
  model.replicate();
  optimizer.step();
  BOOST_TEST(nvtx_ranges == "replicate()step(finish(reduce: allreduce()))");
}

}  // namespace lockstep::stand_in
