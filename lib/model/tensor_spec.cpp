#include "model/tensor_spec.hpp"

#include <array>
#include <unordered_set>

#include "base/access.hpp"
#include "base/hash.hpp"
#include "team/team_state.hpp"

namespace lockstep::detail::inline model {
namespace {

struct Adopted {
  std::uintptr_t begin;
  std::uintptr_t end;
  std::string what;
};

void check_training(const TensorSpec& spec, int ranks) {
  require(is_float(spec.type), "{} cannot be trained. Make it a buffer.", name_of(spec.type));
  require(spec.gradient_type == spec.type || spec.gradient_type == wide_type(spec.type),
          "its gradient cannot be {}: only a 16-bit tensor may have another type there, f32",
          name_of(spec.gradient_type));
  require(spec.uses >= 1, "it must be used at least once a grain, not {} times", spec.uses);
  if (spec.dense()) return;
  require(!spec.shape.empty(), "a table needs at least one dimension, for its rows");
  require(spec.max_rows >= 0, "a table's max_rows must not be negative, but is {}", spec.max_rows);
  require(!spec.gradient, "a table has no dense gradient to adopt");
  require(spec.width() <= max_row_elements,
          "a row of a table may have at most 2^30 elements, not {}", spec.width());
  element_count({ranks, spec.max_rows, std::max<std::int64_t>(spec.width(), 1)});
}

void check_tensor(const TensorSpec& spec, TeamState& team, std::vector<Adopted>& adopted) {
  require_known(spec.kind, TensorKind::rank_state, "kind of tensor");
  check_name(spec.name);
  std::ignore = spec.bytes();
  if (spec.trained()) {
    check_training(spec, team.size());
  } else {
    require(!spec.gradient && spec.gradient_type == spec.type,
            "it is not trained, so it has no gradient");
  }
  const auto adopt = [&](std::optional<void*> data, DType type, std::string_view part) {
    if (!data || spec.count() == 0) return;
    const std::string what = fmt::format("the memory for the {} of \"{}\"", part, spec.name);
    team.device().require_own(*data, what);
    const auto begin = reinterpret_cast<std::uintptr_t>(*data);
    require(begin % size_of(type) == 0, "{} is not aligned for {}", what, name_of(type));
    adopted.push_back({begin, begin + (spec.count() * size_of(type)), what});
  };
  adopt(spec.values, spec.type, "values");
  adopt(spec.gradient, spec.gradient_type, "gradient");
}

void check_tensors(const std::vector<Tensor>& tensors, TeamState& team) {
  if (tensors.size() > max_tensors) {
    fail(ErrorCode::limit, "{} tensors are more than the limit of {}", tensors.size(), max_tensors);
  }
  std::unordered_set<std::string_view> names(tensors.size());
  std::vector<Adopted> adopted;
  for (std::size_t id = 0; id < tensors.size(); ++id) {
    const TensorSpec& spec = *Access::state(tensors[id]);
    try {
      check_tensor(spec, team, adopted);
      require(names.insert(spec.name).second, "an earlier tensor has the same name");
    } catch (const Error& error) {
      fail(error.code(), "tensor {} \"{}\": {}", id, spec.name.substr(0, max_name_bytes / 8),
           error.message());
    }
  }
  std::ranges::sort(adopted, {}, &Adopted::begin);
  for (std::size_t i = 1; i < adopted.size(); ++i) {
    require(adopted[i - 1].end <= adopted[i].begin,
            "{} overlaps {}. Register tied weights once, with uses(n).", adopted[i - 1].what,
            adopted[i].what);
  }
}

void check_options(const ReplicaOptions& options) {
  require_known(options.grain, Reduction::mean, "reduction");
  require_known(options.result, Reduction::mean, "reduction");
  require_known(options.compress, Compression::fp16, "compression");
  require_known(options.accumulation, Accumulation::in_place, "accumulation");
  const bool compresses = options.compress != Compression::none;
  if (options.reproducible && compresses) {
    fail(ErrorCode::unsupported,
         "reproducible and compress do not compose: what compression rounds away depends on the "
         "ranks. Choose one.");
  }
  if (options.error_feedback && !compresses) {
    fail(ErrorCode::unsupported, "error_feedback needs compress, whose errors it feeds back");
  }
  require(options.bucket_bytes >= 0, "bucket_bytes is negative: {}", options.bucket_bytes);
  require(
      options.loss_scale == 0 || (options.loss_scale >= 0x1p-32 && options.loss_scale <= 0x1p64),
      "loss_scale must be 0, or between 2^-32 and 2^64, not {}", options.loss_scale);
  require(options.loss_scale_interval >= 0, "loss_scale_interval must not be negative, but is {}",
          options.loss_scale_interval);
  require(options.max_skipped >= 0, "max_skipped is negative: {}", options.max_skipped);
  require(options.check_every >= 0, "check_every is negative: {}", options.check_every);
}

/// All that must be the same on every rank.
std::string signature(const TensorSpec& spec) {
  static constexpr std::array kinds = {"parameter", "buffer", "table", "rank state"};
  std::string text = fmt::format("{} \"{}\" {}", kinds[static_cast<int>(spec.kind)], spec.name,
                                 describe(spec.type, spec.shape));
  if (spec.kind == TensorKind::table) text += fmt::format(", {} rows a step", spec.max_rows);
  if (spec.gradient_type != spec.type) text += ", f32 gradient";
  if (spec.gradient) text += ", adopted gradient";
  if (spec.frozen) text += ", frozen";
  return text;
}

void compare_tensors(Agreement& agreement, const std::vector<Tensor>& tensors) {
  std::vector<std::uint64_t> hashes(agreement.allreduce(std::ssize(tensors), MPI_MAX));
  for (std::size_t id = 0; id < tensors.size(); ++id) {
    hashes[id] = hash_text(signature(*Access::state(tensors[id])));
  }
  const std::int64_t id = agreement.first_difference(hashes);
  if (id < 0) return;
  agreement.require_same(fmt::format("tensor {}", id),
                         id < std::ssize(tensors)
                             ? signature(*Access::state(tensors[id]))
                             : fmt::format("none (the list has {} tensors)", tensors.size()),
                         "Every rank must register the same tensors in the same order.");
}

void compare_options(Agreement& agreement, const ReplicaOptions& options) {
  static constexpr std::array reductions = {"sum", "mean"};
  static constexpr std::array compressions = {"none", "bf16", "fp16"};
  const auto text = [](auto value) { return fmt::format("{}", value); };
  const std::vector<std::pair<const char*, std::string>> values = {
      {"grain", reductions[static_cast<int>(options.grain)]},
      {"result", reductions[static_cast<int>(options.result)]},
      {"compress", compressions[static_cast<int>(options.compress)]},
      {"error_feedback", text(options.error_feedback)},
      {"reproducible", text(options.reproducible)},
      {"overlap", text(options.overlap)},
      {"bucket_bytes", text(options.bucket_bytes)},
      {"loss_scale", text(options.loss_scale)},
      {"loss_scale_interval", text(options.loss_scale_interval)},
      {"max_skipped", text(options.max_skipped)},
      {"check_every", text(options.check_every)},
      {"accumulation", options.accumulation == Accumulation::exact ? "exact" : "in_place"}};
  for (const auto& [name, value] : values) {
    agreement.require_same(fmt::format("the replica's option {}", name), value,
                           "Every rank must set the same options.");
  }
}

}  // namespace

ReplicaOptions agree_on_model(TeamState& team, const std::vector<Tensor>& tensors,
                              ReplicaOptions options) {
  Agreement& agreement = team.agreement();
  agreement.agree([&] {
    check_options(options);
    check_tensors(tensors, team);
  });
  compare_tensors(agreement, tensors);

  if (options.bucket_bytes == 0) options.bucket_bytes = team.settings().bucket_bytes;
  if (options.check_every == 0) options.check_every = team.settings().check_every;
  const auto needs_scale = [](const Tensor& tensor) {
    return Access::state(tensor)->trained() && tensor.type() == f16;
  };
  if (options.loss_scale == 0 && std::ranges::any_of(tensors, needs_scale)) {
    options.loss_scale = 65536;
  }
  compare_options(agreement, options);
  return options;
}

}  // namespace lockstep::detail::inline model
