#include "model/replication.hpp"

namespace lockstep::detail::inline model {
namespace {

/// Parameters that the library has laid end to end travel as one range.
void add_parameters(const Model& model, int root, std::vector<Range>& ranges) {
  for (const TensorId id : model.storage.parameters()) {
    const Stored& tensor = model.storage[id];
    if (ranges.empty() || !tensor.values_follow) {
      ranges.push_back({tensor.values, 0, root, model.storage.values_shared()});
    }
    ranges.back().bytes =
        advance(tensor.values, tensor.spec->bytes()) - advance(ranges.back().data, 0);
  }
}

struct Buffers {
  std::vector<Range> singles, doubles, others;
  std::vector<Convert> before, after;
};

Task average(const Model& model, const Buffers& buffers, Stream stream) {
  const auto convert_all = [&](const std::vector<Convert>& conversions) {
    for (const Convert& convert : conversions) {
      model.kernels().launch(convert, jobs_for(convert.count), stream);
    }
  };
  Transport& transport = model.team.transport();
  convert_all(buffers.before);
  co_await transport.allreduce(buffers.singles, f32, Op::sum, stream);
  co_await transport.allreduce(buffers.doubles, f64, Op::sum, stream);
  co_await transport.broadcast(buffers.others, stream);
  convert_all(buffers.after);
}

}  // namespace

void broadcast_values(const Model& model, Replicated what, int root, std::string_view call) {
  TeamState& team = model.team;
  team.collectives().checked([&] {
    require(root >= 0 && root < team.size(), "{} is not a valid root: the team has {} ranks", root,
            team.size());
  });
  team.collectives().require_no_open_step(call);
  const bool everything = what == Replicated::everything;
  std::vector<Range> ranges;
  if (everything) add_parameters(model, root, ranges);
  for (TensorId id = 0; id < model.storage.size(); ++id) {
    const Stored& tensor = model.storage[id];
    const TensorKind kind = tensor.spec->kind;
    if (tensor.count > 0 &&
        (kind == TensorKind::buffer || (everything && kind == TensorKind::table))) {
      ranges.push_back({tensor.values, tensor.spec->bytes(), root});
    }
  }
  const Tracer::Span span(team.tracer(), "replicate");
  team.collectives().run(fmt::format("{}(replica {}, root {})", call, model.number, root),
                         model.device().space(), model.stream(),
                         [&](Stream stream) { return team.transport().broadcast(ranges, stream); });
}

void average_buffers(const Model& model, DeviceArray<float>& scratch) {
  TeamState& team = model.team;
  const std::string call = fmt::format("average_buffers(replica {})", model.number);
  team.collectives().require_no_open_step(call);
  std::vector<const Stored*> tensors;
  std::int64_t short_elements = 0;
  for (TensorId id = 0; id < model.storage.size(); ++id) {
    const Stored& tensor = model.storage[id];
    if (tensor.spec->kind != TensorKind::buffer || tensor.count == 0) continue;
    tensors.push_back(&tensor);
    if (is_16_bit_float(tensor.spec->type)) short_elements += tensor.count;
  }
  if (scratch.size() < short_elements) {
    team.collectives().enter(call);
    team.agreement().agree([&] { scratch = {model.device(), short_elements, "reduction"}; });
  }

  const double one_over_ranks = in_default_arithmetic(std::divides<double>(), 1, team.size());
  Buffers buffers;
  float* next = scratch.data();
  for (const Stored* tensor : tensors) {
    const DType type = tensor->spec->type;
    if (!is_float(type)) {
      buffers.others.push_back({tensor->values, tensor->spec->bytes(), 0});
      continue;
    }
    void* sum = tensor->values;
    if (is_16_bit_float(type)) {
      sum = std::exchange(next, next + tensor->count);
      buffers.before.push_back({sum, tensor->values, tensor->count, type, Convert::to_wide});
    }
    (type == f64 ? buffers.doubles : buffers.singles)
        .push_back({sum, tensor->count * size_of(wide_type(type))});
    buffers.after.push_back(
        {tensor->values, sum, tensor->count, type, Convert::from_wide, one_over_ranks});
  }
  team.collectives().run(call, model.device().space(), model.stream(),
                         [&](Stream stream) { return average(model, buffers, stream); });
}

}  // namespace lockstep::detail::inline model
