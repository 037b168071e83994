#include "bindings/c/handles.hpp"

using namespace lockstep;
using namespace lockstep::detail::c;

const char* lockstep_encode_name(const char* name) {
  return get(__func__, [&] {
    thread_local std::string encoded;
    encoded = encode_name(not_null(name, "name"));
    return encoded.c_str();
  });
}

const char* const* lockstep_list_checkpoints(const char* folder) {
  return get(__func__, [&] {
    thread_local std::vector<std::string> paths;
    thread_local std::vector<const char*> pointers;
    paths = list_checkpoints(not_null(folder, "folder"));
    pointers.clear();
    for (const std::string& path : paths) pointers.push_back(path.c_str());
    pointers.push_back(nullptr);
    return pointers.data();
  });
}

lockstep_status lockstep_checkpoint_file_create(const char* path, lockstep_checkpoint_file** file) {
  return call(__func__, [&] {
    auto& handle = result(file, "file");
    const CheckpointFile opened(not_null(path, "path"));
    RecordList<lockstep_array_info, ArrayInfo> arrays;
    arrays.assign(opened.arrays(), record_of);
    handle = make<lockstep_checkpoint_file>(opened, std::move(arrays));
  });
}

lockstep_status lockstep_checkpoint_file_destroy(lockstep_checkpoint_file** file) {
  return call(__func__, [&] { destroy(file); });
}

const char* lockstep_checkpoint_file_path(const lockstep_checkpoint_file* file) {
  return get(__func__, [&] { return open(file).file.path().c_str(); });
}

int64_t lockstep_checkpoint_file_bytes(const lockstep_checkpoint_file* file) {
  return get(__func__, [&] { return open(file).file.bytes(); });
}

int lockstep_checkpoint_file_format_version(const lockstep_checkpoint_file* file) {
  return get(__func__, [&] { return open(file).file.format_version(); });
}

int64_t lockstep_checkpoint_file_step(const lockstep_checkpoint_file* file) {
  return get(__func__, [&] { return open(file).file.step(); });
}

double lockstep_checkpoint_file_score(const lockstep_checkpoint_file* file) {
  return get(__func__, [&] { return open(file).file.score(); });
}

int lockstep_checkpoint_file_ranks(const lockstep_checkpoint_file* file) {
  return get(__func__, [&] { return open(file).file.ranks(); });
}

const char* lockstep_checkpoint_file_library_version(const lockstep_checkpoint_file* file) {
  return get(__func__, [&] { return open(file).file.library_version().c_str(); });
}

const char* lockstep_checkpoint_file_created(const lockstep_checkpoint_file* file) {
  return get(__func__, [&] { return open(file).file.created().c_str(); });
}

const lockstep_array_info* lockstep_checkpoint_file_arrays(const lockstep_checkpoint_file* file) {
  return get(__func__, [&] { return open(file).arrays.first(); });
}

const lockstep_array_info* lockstep_checkpoint_file_find(const lockstep_checkpoint_file* file,
                                                         const char* array_path) {
  return get(__func__, [&]() -> const lockstep_array_info* {
    const ArrayInfo* found = open(file).file.find(not_null(array_path, "array_path"));
    if (found == nullptr) return nullptr;
    return file->arrays.first() + (found - file->file.arrays().data());
  });
}

lockstep_status lockstep_checkpoint_file_read(const lockstep_checkpoint_file* file,
                                              const char* array_path, void* data, int64_t first,
                                              int64_t count) {
  return call(__func__, [&] {
    open(file).file.read(not_null(array_path, "array_path"), data, first, count);
  });
}

lockstep_status lockstep_checkpoint_file_verify(const lockstep_checkpoint_file* file) {
  return call(__func__, [&] { open(file).file.verify(); });
}
