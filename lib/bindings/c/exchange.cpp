#include "bindings/c/handles.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

namespace {

ExportOptions convert(const lockstep_export_options* options) {
  const auto given = unpack(options, lockstep_export_defaults(), "lockstep_export_defaults()");
  return {.type = static_cast<ExportType>(given.type),
          .shard_bytes = given.shard_bytes,
          .group = given.group,
          .ema = given.ema};
}

}  // namespace

lockstep_status lockstep_replica_export(lockstep_replica* model, const char* path,
                                        const lockstep_export_options* options) {
  return call(__func__, [&] {
    ExportOptions chosen;
    on_all_or_none(*open(model).team, [&] {
      not_null(path, "path");
      chosen = convert(options);
    });
    export_parameters(*model->team, model->model, path, chosen);
  });
}

lockstep_status lockstep_checkpoint_file_export(const lockstep_checkpoint_file* file,
                                                const char* path,
                                                const lockstep_export_options* options) {
  return call(__func__, [&] {
    const CheckpointFile& checkpoint = open(file).file;
    export_checkpoint(checkpoint, not_null(path, "path"), convert(options));
  });
}
