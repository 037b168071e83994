#include <algorithm>

#include "bindings/c/handles.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

namespace {

CheckpointOptions convert(const lockstep_checkpoint_options* options) {
  const auto given =
      unpack(options, lockstep_checkpoint_defaults(), "lockstep_checkpoint_defaults()");
  return {.keep = given.keep,
          .staging_bytes = given.staging_bytes,
          .read_only = given.read_only,
          .gpu_staging_bytes = given.gpu_staging_bytes,
          .keep_every = given.keep_every,
          .interval = given.interval,
          .fresh = given.fresh};
}

LoadOptions convert(const lockstep_load_options* options) {
  const auto given = unpack(options, lockstep_load_defaults(), "lockstep_load_defaults()");
  return {.strict = given.strict,
          .group = given.group,
          .strip_prefix = given.strip_prefix,
          .skip_mismatched = given.skip_mismatched,
          .allow_untied = given.allow_untied};
}

void track(lockstep_checkpoints* handle, const char* prefix, Trackable& item) {
  open(handle).checkpoints.track_under(prefix != nullptr ? prefix : "", item);
}

Subdomain convert(const lockstep_subdomain* subdomain, int dimensions) {
  const auto given = unpack(not_null(subdomain, "subdomain"), lockstep_subdomain{},
                            "a struct whose `size` is sizeof(lockstep_subdomain)");
  const auto unless_null = [&](const int64_t* values) {
    return values != nullptr ? shape_of(dimensions, values) : Shape();
  };
  return {.global = shape_of(dimensions, not_null(given.global, "global")),
          .first = shape_of(dimensions, not_null(given.first, "first")),
          .halo = unless_null(given.halo),
          .count = unless_null(given.count)};
}

using Copies = std::map<std::string, std::string>;

/// Replaces the copy called `name`. If there was none, it passes the new one to `track`.
void set_copy(Copies& copies, const std::string& name, std::string value,
              const std::function<void(std::string&)>& track) {
  const auto [entry, is_new] = copies.insert_or_assign(name, std::move(value));
  try {
    if (is_new) track(entry->second);
  } catch (...) {
    copies.erase(entry);
    throw;
  }
}

}  // namespace

lockstep_status lockstep_checkpoints_create(lockstep_team* team, const char* folder,
                                            const lockstep_checkpoint_options* options,
                                            lockstep_checkpoints** checkpoints) {
  return call(__func__, [&] {
    CheckpointOptions chosen;
    prepare(team, checkpoints, [&] {
      not_null(folder, "folder");
      chosen = convert(options);
    });
    *checkpoints = make<lockstep_checkpoints>(team->team, Copies(), Copies(),
                                              Checkpoints(*team->team, folder, chosen));
  });
}

lockstep_status lockstep_checkpoints_destroy(lockstep_checkpoints** checkpoints) {
  return call(__func__, [&] { destroy(checkpoints); });
}

lockstep_status lockstep_checkpoints_track_replica(lockstep_checkpoints* checkpoints,
                                                   const char* prefix, lockstep_replica* model) {
  return call(__func__, [&] { track(checkpoints, prefix, open(model).model); });
}

lockstep_status lockstep_checkpoints_track_optimizer(lockstep_checkpoints* checkpoints,
                                                     const char* prefix,
                                                     lockstep_optimizer* optimizer) {
  return call(__func__, [&] { track(checkpoints, prefix, open(optimizer).optimizer); });
}

lockstep_status lockstep_checkpoints_track_lbfgs(lockstep_checkpoints* checkpoints,
                                                 const char* prefix, lockstep_lbfgs* lbfgs) {
  return call(__func__, [&] { track(checkpoints, prefix, open(lbfgs).lbfgs); });
}

lockstep_status lockstep_checkpoints_track_sampler(lockstep_checkpoints* checkpoints,
                                                   const char* prefix, lockstep_sampler* sampler) {
  return call(__func__, [&] { track(checkpoints, prefix, open(sampler).sampler); });
}

lockstep_status lockstep_checkpoints_track_reservoir(lockstep_checkpoints* checkpoints,
                                                     const char* prefix,
                                                     lockstep_reservoir* reservoir) {
  return call(__func__, [&] { track(checkpoints, prefix, open(reservoir).reservoir); });
}

lockstep_status lockstep_checkpoints_track_statistics(lockstep_checkpoints* checkpoints,
                                                      const char* prefix,
                                                      lockstep_statistics* statistics) {
  return call(__func__, [&] { track(checkpoints, prefix, open(statistics).statistics); });
}

lockstep_status lockstep_checkpoints_track_array(lockstep_checkpoints* checkpoints,
                                                 const char* name, void* data, lockstep_dtype type,
                                                 int dimensions, const int64_t* shape,
                                                 lockstep_stream stream) {
  return call(__func__, [&] {
    open(checkpoints)
        .checkpoints.track_array(not_null(name, "name"), data, DType{type},
                                 shape_of(dimensions, shape), stream);
  });
}

lockstep_status lockstep_checkpoints_track_rank_array(lockstep_checkpoints* checkpoints,
                                                      const char* name, void* data,
                                                      lockstep_dtype type, int dimensions,
                                                      const int64_t* shape,
                                                      lockstep_stream stream) {
  return call(__func__, [&] {
    open(checkpoints)
        .checkpoints.track_rank_array(not_null(name, "name"), data, DType{type},
                                      shape_of(dimensions, shape), stream);
  });
}

lockstep_status lockstep_checkpoints_track_distributed(lockstep_checkpoints* checkpoints,
                                                       const char* name, void* data,
                                                       lockstep_dtype type, int dimensions,
                                                       const int64_t* shape,
                                                       const lockstep_subdomain* subdomain,
                                                       lockstep_stream stream) {
  return call(__func__, [&] {
    Shape extents;
    Subdomain place;
    on_all_or_none(*open(checkpoints).team, [&] {
      not_null(name, "name");
      detail::require(dimensions >= 0, "the array or its subdomain is not valid: it has {} axes",
                      dimensions);
      extents = shape_of(dimensions, shape);
      place = convert(subdomain, dimensions);
    });
    checkpoints->checkpoints.track_distributed(name, data, DType{type}, extents, place, stream);
  });
}

lockstep_status lockstep_checkpoints_track_rows(lockstep_checkpoints* checkpoints, const char* name,
                                                void* data, lockstep_dtype type, int dimensions,
                                                const int64_t* shape, int64_t* count,
                                                lockstep_stream stream) {
  return call(__func__, [&] {
    open(checkpoints)
        .checkpoints.track_rows(not_null(name, "name"), data, DType{type},
                                shape_of(dimensions, shape), *not_null(count, "count"), stream);
  });
}

lockstep_status lockstep_checkpoints_set_rank_bytes(lockstep_checkpoints* checkpoints,
                                                    const char* name, const char* bytes,
                                                    int64_t length) {
  return call(__func__, [&] {
    Copies& copies = open(checkpoints).rank_bytes;
    const std::span<const char> given = span_of(bytes, length, "bytes");
    set_copy(copies, not_null(name, "name"), {given.begin(), given.end()},
             [&](std::string& copy) { checkpoints->checkpoints.track_rank_bytes(name, copy); });
  });
}

const char* lockstep_checkpoints_rank_bytes(const lockstep_checkpoints* checkpoints,
                                            const char* name, int64_t* length) {
  return get(__func__, [&] {
    const Copies& copies = open(checkpoints).rank_bytes;
    int64_t& found = result(length, "length");
    const auto entry = copies.find(not_null(name, "name"));
    detail::require(entry != copies.end(),
                    "no bytes \"{}\" have been set; set them, if only to none, before restoring",
                    name);
    found = std::ssize(entry->second);
    return entry->second.data();
  });
}

lockstep_status lockstep_checkpoints_set_text(lockstep_checkpoints* checkpoints, const char* name,
                                              const char* text) {
  return call(__func__, [&] {
    set_copy(open(checkpoints).texts, not_null(name, "name"), not_null(text, "text"),
             [&](std::string& copy) { checkpoints->checkpoints.track_text(name, copy); });
  });
}

const char* lockstep_checkpoints_text(const lockstep_checkpoints* checkpoints, const char* name) {
  return get(__func__, [&] {
    const auto entry = open(checkpoints).texts.find(not_null(name, "name"));
    detail::require(entry != checkpoints->texts.end(),
                    "no text \"{}\" has been set; set it, if only to \"\", before restoring", name);
    return entry->second.c_str();
  });
}

lockstep_status lockstep_checkpoints_untrack(lockstep_checkpoints* checkpoints, const char* name) {
  return call(__func__, [&] {
    open(checkpoints).checkpoints.untrack(not_null(name, "name"));
    checkpoints->texts.erase(name);
    checkpoints->rank_bytes.erase(name);
  });
}

lockstep_status lockstep_checkpoints_peek_rows(lockstep_checkpoints* checkpoints, const char* name,
                                               int64_t* count) {
  return deliver(__func__, count, "count", [&] {
    on_all_or_none(*open(checkpoints).team, [&] { not_null(name, "name"); });
    return checkpoints->checkpoints.peek_rows(name);
  });
}

lockstep_status lockstep_checkpoints_peek(lockstep_checkpoints* checkpoints,
                                          const lockstep_array_info** first) {
  return deliver(__func__, first, "first", [&] {
    return open(checkpoints).arrays.assign(checkpoints->checkpoints.peek(), record_of);
  });
}

lockstep_status lockstep_checkpoints_restore(lockstep_checkpoints* checkpoints, bool* restored) {
  bool ignored = false;
  return deliver(__func__, restored != nullptr ? restored : &ignored, "restored",
                 [&] { return open(checkpoints).checkpoints.restore(); });
}

lockstep_status lockstep_checkpoints_save(lockstep_checkpoints* checkpoints, int64_t step) {
  return call(__func__, [&] { open(checkpoints).checkpoints.save(step); });
}

lockstep_status lockstep_checkpoints_save_scored(lockstep_checkpoints* checkpoints, int64_t step,
                                                 double score) {
  return call(__func__, [&] { open(checkpoints).checkpoints.save(step, score); });
}

lockstep_status lockstep_checkpoints_rewind(lockstep_checkpoints* checkpoints, int64_t step) {
  return call(__func__, [&] { open(checkpoints).checkpoints.rewind(step); });
}

lockstep_status lockstep_checkpoints_due(lockstep_checkpoints* checkpoints, bool* due) {
  return deliver(__func__, due, "due", [&] { return open(checkpoints).checkpoints.due(); });
}

lockstep_status lockstep_checkpoints_on_commit(lockstep_checkpoints* checkpoints,
                                               void (*callback)(int64_t, void*), void* context) {
  return call(__func__, [&] {
    std::function<void(int64_t)> bound;
    if (callback != nullptr) bound = [=](int64_t step) { callback(step, context); };
    open(checkpoints).checkpoints.on_commit(bound);
  });
}

lockstep_status lockstep_checkpoints_wait(lockstep_checkpoints* checkpoints) {
  return call(__func__, [&] { open(checkpoints).checkpoints.wait(); });
}

lockstep_status lockstep_checkpoints_poll(lockstep_checkpoints* checkpoints, bool* done) {
  bool ignored = false;
  return deliver(__func__, done != nullptr ? done : &ignored, "done",
                 [&] { return open(checkpoints).checkpoints.poll(); });
}

int64_t lockstep_checkpoints_step(const lockstep_checkpoints* checkpoints) {
  return get(__func__, [&] { return open(checkpoints).checkpoints.step(); });
}

int lockstep_checkpoints_restored_ranks(const lockstep_checkpoints* checkpoints) {
  return get(__func__, [&] { return open(checkpoints).checkpoints.restored_ranks(); });
}

lockstep_status lockstep_rewind_folder(const char* folder, int64_t step) {
  return call(__func__, [&] { rewind_folder(not_null(folder, "folder"), step); });
}

lockstep_status lockstep_replica_load(lockstep_replica* model, const char* path,
                                      const lockstep_load_options* options, bool* missing) {
  return call(__func__, [&] {
    LoadOptions chosen;
    on_all_or_none(*open(model).team, [&] {
      not_null(path, "path");
      chosen = convert(options);
    });
    const auto lacking = load_parameters(*model->team, model->model, path, chosen);
    if (missing == nullptr) return;
    std::fill_n(missing, model->model.size(), false);
    for (const std::string& name : lacking) missing[model->model.find(name)] = true;
  });
}
