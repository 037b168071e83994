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
          .gpu_staging_bytes = given.gpu_staging_bytes};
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
    *checkpoints = make<lockstep_checkpoints>(std::map<std::string, std::string>(),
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

lockstep_status lockstep_checkpoints_track_sampler(lockstep_checkpoints* checkpoints,
                                                   const char* prefix, lockstep_sampler* sampler) {
  return call(__func__, [&] { track(checkpoints, prefix, open(sampler).sampler); });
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

lockstep_status lockstep_checkpoints_set_text(lockstep_checkpoints* checkpoints, const char* name,
                                              const char* text) {
  return call(__func__, [&] {
    auto& texts = open(checkpoints).texts;
    const auto [entry, is_new] =
        texts.insert_or_assign(not_null(name, "name"), std::string(not_null(text, "text")));
    try {
      if (is_new) checkpoints->checkpoints.track_text(name, entry->second);
    } catch (...) {
      texts.erase(entry);
      throw;
    }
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
