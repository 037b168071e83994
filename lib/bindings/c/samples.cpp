#include "bindings/c/handles.hpp"
#include "bindings/c/views.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

namespace {

ReservoirOptions convert(const lockstep_reservoir_options* options) {
  const auto given = unpack(not_null(options, "options"), lockstep_reservoir_defaults(0, 0),
                            "lockstep_reservoir_defaults()");
  return {.capacity = given.capacity,
          .batch = given.batch,
          .grain = given.grain,
          .horizon = given.horizon,
          .seed = given.seed,
          .stream = given.stream};
}

}  // namespace

lockstep_status lockstep_reservoir_create(lockstep_team* team, const lockstep_sample_field* fields,
                                          int count, const lockstep_reservoir_options* options,
                                          lockstep_reservoir** reservoir) {
  return call(__func__, [&] {
    std::vector<SampleField> described;
    ReservoirOptions chosen;
    prepare(team, reservoir, [&] {
      for (const auto& [name, type, dimensions, shape] : span_of(fields, count, "fields"))
        described.push_back({not_null(name, "name"), DType{type}, shape_of(dimensions, shape)});
      chosen = convert(options);
    });
    *reservoir = make<lockstep_reservoir>(Reservoir(*team->team, described, chosen));
  });
}

lockstep_status lockstep_reservoir_destroy(lockstep_reservoir** reservoir) {
  return call(__func__, [&] { destroy(reservoir); });
}

lockstep_status lockstep_reservoir_add(lockstep_reservoir* reservoir,
                                       const lockstep_array_view* arrays, int count,
                                       const int64_t* keys) {
  return call(__func__, [&] { open(reservoir).reservoir.add(views_of(arrays, count), keys); });
}

lockstep_status lockstep_reservoir_next(lockstep_reservoir* reservoir,
                                        const lockstep_grain** grains, int64_t* count) {
  if (grains != nullptr) *grains = nullptr;
  if (count != nullptr) *count = 0;
  return call(__func__, [&] {
    auto& drawn = open(reservoir).grains;
    // The other ranks are waiting, so a null output is refused only afterwards.
    copy_grains(reservoir->reservoir.next(), drawn);
    *not_null(grains, "grains") = drawn.data();
    *not_null(count, "count") = std::ssize(drawn);
  });
}

const lockstep_array_view* lockstep_reservoir_samples(lockstep_reservoir* reservoir, int field,
                                                      const lockstep_grain* grain) {
  return get(__func__, [&] {
    const Reservoir& source = open(reservoir).reservoir;
    const ArrayView array = source.samples(field, grain_of(not_null(grain, "grain")));
    auto& [shape, record] = reservoir->samples[{field, grain->index}];
    shape = array.shape();
    record = {array.data(), static_cast<int>(array.type()), static_cast<int>(shape.size()),
              shape.data()};
    return &std::as_const(record);
  });
}

int64_t lockstep_reservoir_size(const lockstep_reservoir* reservoir) {
  return get(__func__, [&] { return open(reservoir).reservoir.size(); });
}

int64_t lockstep_reservoir_seen(const lockstep_reservoir* reservoir) {
  return get(__func__, [&] { return open(reservoir).reservoir.seen(); });
}

int64_t lockstep_reservoir_batches(const lockstep_reservoir* reservoir) {
  return get(__func__, [&] { return open(reservoir).reservoir.batches(); });
}

lockstep_status lockstep_statistics_create(lockstep_team* team, int64_t features,
                                           lockstep_stream stream,
                                           lockstep_statistics** statistics) {
  return call(__func__, [&] {
    prepare(team, statistics, [] {});
    *statistics = make<lockstep_statistics>(Statistics(*team->team, features, stream));
  });
}

lockstep_status lockstep_statistics_destroy(lockstep_statistics** statistics) {
  return call(__func__, [&] { destroy(statistics); });
}

lockstep_status lockstep_statistics_add(lockstep_statistics* statistics,
                                        const lockstep_array_view* array) {
  return call(__func__, [&] { open(statistics).statistics.add(view_of(array)); });
}

lockstep_status lockstep_statistics_normalise(const lockstep_statistics* statistics,
                                              const lockstep_array_view* array) {
  return call(__func__, [&] { open(statistics).statistics.normalise(view_of(array)); });
}

lockstep_status lockstep_statistics_denormalise(const lockstep_statistics* statistics,
                                                const lockstep_array_view* array) {
  return call(__func__, [&] { open(statistics).statistics.denormalise(view_of(array)); });
}

int64_t lockstep_statistics_count(const lockstep_statistics* statistics) {
  return get(__func__, [&] { return open(statistics).statistics.count(); });
}

int64_t lockstep_statistics_features(const lockstep_statistics* statistics) {
  return get(__func__, [&] { return open(statistics).statistics.features(); });
}

const double* lockstep_statistics_mean(const lockstep_statistics* statistics) {
  return get(__func__, [&] { return open(statistics).statistics.mean().data(); });
}

const double* lockstep_statistics_variance(const lockstep_statistics* statistics) {
  return get(__func__, [&] { return open(statistics).statistics.variance().data(); });
}
