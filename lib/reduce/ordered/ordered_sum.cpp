// Team::ordered_sum. It works through the arrays a stretch at a time, in a workspace of fixed size.
#include "base/access.hpp"
#include "reduce/ordered/reduce_scatter.hpp"
#include "team/team_state.hpp"

namespace lockstep {
namespace detail::inline reduce {
namespace {

constexpr std::int64_t slots_bytes = 8 * mib;

struct Request {
  const void* data;
  Run run;
  void* sum;
  std::int64_t count;
  DType type;
};

Space check(TeamState& team, const Request& request) {
  require(request.type == f32 || request.type == f64, "ordered_sum takes f32 or f64, not {}",
          name_of(request.type));
  const auto [first, terms] = request.run;
  require(first >= 0 && terms >= 0 && first <= Run::max_index - terms,
          "ordered_sum was given {} terms from index {}; indices go from 0 to 2^62", terms, first);
  require(request.count >= 0, "ordered_sum was given a negative count, {}", request.count);
  element_count({terms, request.count});
  if (request.count == 0) return Space::host;
  require(request.sum != nullptr, "the sum of ordered_sum is a null pointer");
  const Space space = team.device().space_of(request.sum, "the sum of ordered_sum");
  if (terms > 0) {
    require(request.data != nullptr, "the data of ordered_sum is a null pointer");
    require(team.device().space_of(request.data, "the data of ordered_sum") == space,
            "the data and the sum of ordered_sum must both be in host memory, or both on the GPU");
  }
  return space;
}

class OrderedSum {
 public:
  OrderedSum(TeamState& team, const Request& request, Space space, std::span<const Run> runs)
      : team_(team),
        device_(team.device()),
        request_(request),
        space_(space),
        plan_(SumPlan::by_index(runs, team.rank(), team.settings().fan_in,
                                team.topology().node_of_rank)),
        workspace_(team.workspace(
            space, slots_bytes + OrderedReduceScatter::scratch_bytes(
                                     team.size(), team.settings().fan_in, slots_bytes))),
        slices_{team.transport(space), space == Space::host ? host_kernels() : device_.kernels(),
                workspace_.subspan(slots_bytes), team.rank()} {
    const std::int64_t longest = std::ranges::max(runs, {}, &Run::count).count;
    const std::int64_t slots = (2 * std::bit_width(static_cast<std::uint64_t>(longest))) + 2;
    stretch_bytes_ = slots_bytes / slots / 256 * 256;
    sums_.home = workspace_.data();
    for (std::int64_t slot = 1; slot < slots; ++slot) {
      sums_.slots.push_back(workspace_.data() + (slot * stretch_bytes_));
    }
  }

  Task run(Stream stream) {
    const std::int64_t total = request_.count * size_of(request_.type);
    for (std::int64_t done = 0; done < total; done += stretch_bytes_) {
      const std::int64_t bytes = std::min(stretch_bytes_, total - done);
      add_own_terms(advance(request_.data, done), total, bytes, stream);
      const std::vector<Range> slices =
          even_slices({sums_.home, bytes}, request_.type, team_.size());
      co_await slices_.run(plan_, plan_.nodes, sums_, slices, request_.type, stream);
      co_await team_.transport(space_).allgather(slices, stream);
      copy(advance(request_.sum, done), sums_.home, bytes, stream);
    }
  }

 private:
  void copy(void* to, const void* from, std::int64_t bytes, Stream stream) {
    if (space_ == Space::device) {
      device_.copy(to, from, bytes, stream);
    } else {
      std::memcpy(to, from, bytes);
    }
  }

  void add_own_terms(const void* first_term, std::int64_t stride, std::int64_t bytes,
                     Stream stream) {
    if (plan_.terms.empty()) {
      space_ == Space::device ? device_.zero(sums_.home, bytes, stream)
                              : void(std::memset(sums_.home, 0, bytes));
    }
    for (std::int64_t term = 0; term < request_.run.count; ++term) {
      copy(sums_.home, advance(first_term, term * stride), bytes, stream);
      const Run so_far{request_.run.first, term + 1};
      const std::vector<Addition> additions = so_far == request_.run
                                                  ? sums_.merge_last(so_far, sums_.home)
                                                  : sums_.merge_and_store(so_far, sums_.home);
      slices_.kernels.add(additions, bytes / size_of(request_.type), request_.type, stream);
    }
  }

  TeamState& team_;
  Device& device_;
  Request request_;
  Space space_;
  SumPlan plan_;
  std::span<std::byte> workspace_;
  OrderedReduceScatter slices_;
  std::int64_t stretch_bytes_ = 0;
  PartialSums sums_;
};

}  // namespace
}  // namespace detail::inline reduce

void Team::ordered_sum(const void* data, std::int64_t first, std::int64_t terms, void* sum,
                       std::int64_t count, DType type, Stream stream) {
  using namespace detail;
  TeamState& team = *Access::state(*this);
  const Request request{data, {first, terms}, sum, count, type};
  const Space space = team.collectives().checked([&] { return check(team, request); });
  const std::string call = fmt::format("ordered_sum({}[{}] in {} memory)", name_of(type), count,
                                       space == Space::host ? "host" : "device");
  team.collectives().enter_mid_step(call);
  const auto runs = team.agreement().allgather_values<Run>({&request.run, 1});
  require_disjoint(runs, "term", team.monitor().hosts());
  if (count == 0) return;
  OrderedSum ordered(team, request, space, runs);
  team.collectives().run(call, space, stream, [&](Stream on) { return ordered.run(on); });
  // Without a side stream, nothing else keeps the next call, on another stream, off the workspace.
  if (space == Space::device && team.streams().side(stream) == stream)
    team.streams().wait_for(stream);
}

}  // namespace lockstep
