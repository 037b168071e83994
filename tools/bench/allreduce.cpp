// Gradients through a Replica, in the library's memory; then every size through Team::allreduce, in
// the caller's.
#include <fmt/format.h>

#include <algorithm>

#include "model.hpp"
#include "plain_mpi.hpp"
#include "raw_nccl.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

// The lengths of the library's default buckets.
std::vector<std::int64_t> bucket_counts(std::int64_t count) {
  std::vector<std::int64_t> counts;
  for (; count > 0; count -= counts.back()) {
    counts.push_back(std::min(count, (counts.empty() ? mib : 25 * mib) / float_bytes));
  }
  return counts;
}

void gradients_against_nccl(Context& context) {
  if (context.team().transport() != TransportKind::nccl) {
    return context.skip("gradients", "the baseline needs NCCL ranks; or pass --device cpu");
  }
  Model model(context, gpt2_shapes(context));
  FlatSum flat(context, model.count());
  const NcclSum nccl_sum = connect_nccl(context.device().stream());
  const std::vector<std::int64_t> buckets = bucket_counts(model.count());
  const auto sum_buckets = [&](float* data) {
    for (const std::int64_t count : buckets) {
      nccl_sum(data, count);
      data += count;
    }
  };
  const auto ms = context.race(
      {[&] { return model.time_reduction(); }, flat.contender("ncclAllReduce", sum_buckets)});
  const Counters counters = context.team().counters();
  context.report(
      {"gradients",
       model.bytes(),
       ms[0],
       {{"nccl_allreduce", ms[1]}},
       {{"buckets", counters.buckets / counters.steps}, {"baseline_buckets", buckets.size()}}});
}

Row row_against_mpi(const std::string& name, std::int64_t bytes, const std::vector<double>& ms) {
  return {name, bytes, ms[0], {{"mpi_allreduce", ms[1]}, {"mpi_allreduce_pieces", ms[2]}}};
}

void race_against_mpi(Context& context, const std::string& name, std::int64_t bytes,
                      const Contender& ours, FlatSum& flat, std::int64_t piece) {
  const auto ms = context.race({ours, flat.mpi_contender(whole), flat.mpi_contender(piece)});
  context.report(row_against_mpi(name, bytes, ms));
}

Contender team_contender(Team& team, FlatSum& flat) {
  return flat.contender("Team::allreduce",
                        [&](float* data) { team.allreduce(data, flat.count()); });
}

// Any sum reads and writes every rank's buffer once, so the time for just that is the row's floor.
void gradients_on_one_node(Context& context, const Contender& ours, FlatSum& flat,
                           std::int64_t piece) {
  const Noise noise(context.device(), context.team().rank());
  const auto own = context.device().array<float>(flat.count());
  const Contender memory_pass = [&] {
    return context.time([&] { noise.add(own.get(), flat.count()); });
  };
  const auto ms =
      context.race({ours, flat.mpi_contender(whole), flat.mpi_contender(piece), memory_pass});
  Row row = row_against_mpi("gradients", flat.count() * float_bytes, ms);
  row.figures["memory_pass_ms"] = ms[3];
  context.report(row);
}

void gradients_against_mpi(Context& context, std::int64_t piece) {
  Model model(context, resnet50_shapes(context));
  FlatSum flat(context, model.count());
  const Contender ours = [&] { return model.time_reduction(); };
  if (context.team().nodes() == 1) return gradients_on_one_node(context, ours, flat, piece);
  race_against_mpi(context, "gradients", model.bytes(), ours, flat, piece);
  // Between nodes the network sets the pace, so the bare sum shows what the norm and the mean add.
  race_against_mpi(context, "gradients_as_buffer", model.bytes(),
                   team_contender(context.team(), flat), flat, piece);
}

std::string buffer_name(std::int64_t bytes) {
  if (bytes >= gib) return fmt::format("buffer_{}GiB", bytes / gib);
  if (bytes >= mib) return fmt::format("buffer_{}MiB", bytes / mib);
  return fmt::format("buffer_{}KiB", bytes / kib);
}

void buffer_against_mpi(Context& context, std::int64_t bytes, std::int64_t piece) {
  Team& team = context.team();
  const std::string name = buffer_name(bytes);
  if (!context.wants(name)) return;
  // MPI_Allreduce may take twice the buffer again.
  if (largest(3 * bytes * team.local_size() > team.free_bytes() ? 1 : 0) > 0) {
    return context.skip(name, "too little memory");
  }
  FlatSum flat(context, bytes / float_bytes);
  race_against_mpi(context, name, bytes, team_contender(team, flat), flat, piece);
}

}  // namespace

void allreduce_suite(Context& context) {
  if (context.on_gpu()) return gradients_against_nccl(context);

  const std::int64_t piece = best_piece(context, context.shrunk(64 * mib / float_bytes));
  if (context.wants("gradients")) gradients_against_mpi(context, piece);
  // MPI changes its algorithm, and the data its cache, among the small sizes.
  for (std::int64_t bytes = kib; bytes <= context.shrunk(gib); bytes *= bytes < 4 * mib ? 2 : 4) {
    buffer_against_mpi(context, bytes, piece);
  }
}

}  // namespace lockstep::bench
