#include "bindings/c/handles.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

lockstep_status lockstep_snapshots_create(lockstep_replica* model, int slots,
                                          lockstep_snapshots** snapshots) {
  return call(__func__, [&] {
    auto& handle = result(snapshots, "snapshots");
    handle = make<lockstep_snapshots>(Snapshots(open(model).model, slots));
  });
}

lockstep_status lockstep_snapshots_destroy(lockstep_snapshots** snapshots) {
  return call(__func__, [&] { destroy(snapshots); });
}

int64_t lockstep_snapshots_bytes(const lockstep_snapshots* snapshots) {
  return get(__func__, [&] { return open(snapshots).snapshots.bytes(); });
}

int64_t lockstep_snapshots_offset(const lockstep_snapshots* snapshots, int id) {
  return get(__func__, [&] { return open(snapshots).snapshots.offset(id); });
}

lockstep_status lockstep_snapshots_publish(lockstep_snapshots* snapshots, int64_t version,
                                           bool* published) {
  return deliver(__func__, published, "published",
                 [&] { return open(snapshots).snapshots.publish(version); });
}

lockstep_status lockstep_snapshots_read(lockstep_snapshots* snapshots, void* to,
                                        lockstep_stream stream, int64_t* version) {
  return deliver(__func__, version, "version",
                 [&] { return open(snapshots).snapshots.read(to, stream); });
}
