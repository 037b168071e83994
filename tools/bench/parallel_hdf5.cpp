#include "parallel_hdf5.hpp"

#include <hdf5.h>

#include <stdexcept>
#include <vector>

#ifdef H5_HAVE_PARALLEL

namespace lockstep::bench {
namespace {

template <class Result>
Result checked(Result result) {
  if (result < 0) throw std::runtime_error("a call of parallel HDF5 failed");
  return result;
}

class Identifier {
 public:
  explicit Identifier(hid_t id) : id_(checked(id)) {}
  ~Identifier() { H5Idec_ref(id_); }
  Identifier(const Identifier&) = delete;
  Identifier& operator=(const Identifier&) = delete;

  [[nodiscard]] hid_t get() const { return id_; }

 private:
  hid_t id_;
};

/// An array of `shape` in which `count` elements from `first` are selected.
hid_t hyperslab(const Shape& shape, const Shape& first, const Shape& count) {
  const auto sizes = [](const Shape& values) {
    return std::vector<hsize_t>(values.begin(), values.end());
  };
  const hid_t space =
      checked(H5Screate_simple(static_cast<int>(shape.size()), sizes(shape).data(), nullptr));
  checked(H5Sselect_hyperslab(space, H5S_SELECT_SET, sizes(first).data(), nullptr,
                              sizes(count).data(), nullptr));
  return space;
}

Shape with_halos(const Subdomain& place) {
  Shape shape = place.count;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) shape[axis] += 2 * place.halo[axis];
  return shape;
}

/// What a write and a read have in common.
struct CollectiveTransfer {
  explicit CollectiveTransfer(const Subdomain& place)
      : in_memory(hyperslab(with_halos(place), place.halo, place.count)),
        in_file(hyperslab(place.global, place.first, place.count)) {
    checked(H5Pset_fapl_mpio(access.get(), MPI_COMM_WORLD, MPI_INFO_NULL));
    checked(H5Pset_dxpl_mpio(mode.get(), H5FD_MPIO_COLLECTIVE));
  }

  Identifier in_memory, in_file;
  Identifier access{H5Pcreate(H5P_FILE_ACCESS)};
  Identifier mode{H5Pcreate(H5P_DATASET_XFER)};
};

}  // namespace

bool has_parallel_hdf5() { return true; }

void write_with_hdf5(const std::string& path, const double* block, const Subdomain& place) {
  const CollectiveTransfer transfer(place);
  const Identifier file(H5Fcreate(path.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, transfer.access.get()));
  const Identifier storage(H5Pcreate(H5P_DATASET_CREATE));
  checked(H5Pset_fill_time(storage.get(), H5D_FILL_TIME_NEVER));
  const Identifier dataset(H5Dcreate2(file.get(), "field", H5T_NATIVE_DOUBLE,
                                      transfer.in_file.get(), H5P_DEFAULT, storage.get(),
                                      H5P_DEFAULT));
  checked(H5Dwrite(dataset.get(), H5T_NATIVE_DOUBLE, transfer.in_memory.get(),
                   transfer.in_file.get(), transfer.mode.get(), block));
  checked(H5Fflush(file.get(), H5F_SCOPE_GLOBAL));  // It calls MPI_File_sync.
}

void read_with_hdf5(const std::string& path, double* block, const Subdomain& place) {
  const CollectiveTransfer transfer(place);
  const Identifier file(H5Fopen(path.c_str(), H5F_ACC_RDONLY, transfer.access.get()));
  const Identifier dataset(H5Dopen2(file.get(), "field", H5P_DEFAULT));
  checked(H5Dread(dataset.get(), H5T_NATIVE_DOUBLE, transfer.in_memory.get(),
                  transfer.in_file.get(), transfer.mode.get(), block));
}

}  // namespace lockstep::bench

#else

namespace lockstep::bench {

bool has_parallel_hdf5() { return false; }

void write_with_hdf5(const std::string& /*path*/, const double* /*block*/,
                     const Subdomain& /*place*/) {
  throw std::logic_error("this HDF5 is serial");
}

void read_with_hdf5(const std::string& /*path*/, double* /*block*/, const Subdomain& /*place*/) {
  throw std::logic_error("this HDF5 is serial");
}

}  // namespace lockstep::bench

#endif
