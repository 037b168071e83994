#include "bench.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "suites.hpp"

namespace lockstep::bench {
namespace {

struct Suite {
  const char* name;
  void (*run)(Context&);
};

constexpr auto suites = std::to_array<Suite>({
    {"allreduce", allreduce_suite},
    {"update", update_suite},
    {"gradients", gradients_suite},
    {"step", step_suite},
    {"replicate", replicate_suite},
    {"sparse", sparse_suite},
    {"checkpoint", checkpoint_suite},
    {"field", field_suite},
    {"reproducible", reproducible_suite},
    {"overlap", overlap_suite},
    {"growth", growth_suite},
    {"trace", trace_suite},
});

}  // namespace

std::vector<std::string> suite_names() {
  std::vector<std::string> names(suites.size());
  std::ranges::transform(suites, names.begin(), &Suite::name);
  return names;
}

void run(const Options& options) {
  const auto* suite = std::ranges::find(suites, options.suite, &Suite::name);
  if (suite == suites.end()) throw std::invalid_argument("there is no suite " + options.suite);

  const int wanted = options.thread_multiple ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED;
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, wanted, &provided);
  if (provided < wanted) throw std::runtime_error("this MPI lacks the thread support asked for");

  // A rank that throws leaves without MPI_Finalize, so that the launcher ends the others.
  {
    Context context(options);
    suite->run(context);
    context.finish();
  }
  MPI_Finalize();
}

}  // namespace lockstep::bench
