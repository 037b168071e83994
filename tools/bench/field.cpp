// Saves and restores a solver's field of 1 GiB, cut along its slowest or its fastest axis.
#include <lockstep/checkpoints.hpp>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "noise.hpp"
#include "parallel_hdf5.hpp"
#include "scratch.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

constexpr std::int64_t cell_bytes = sizeof(double);

/// This rank's block of a cube of f64, which has two halo cells on every side.
Subdomain block_of_cube(Context& context, int axis) {
  const auto side =
      static_cast<std::int64_t>(std::ceil(std::cbrt(context.shrunk(gib / cell_bytes)) - 1e-6));
  const int rank = context.team().rank(), ranks = context.team().size();
  Subdomain place = {.global = Shape(3, std::max<std::int64_t>(side, ranks)),
                     .first = Shape(3),
                     .halo = Shape(3, 2)};
  place.count = place.global;
  place.first[axis] = place.global[axis] * rank / ranks;
  place.count[axis] = (place.global[axis] * (rank + 1) / ranks) - place.first[axis];
  return place;
}

std::int64_t bytes_in(const Shape& shape) { return shape[0] * shape[1] * shape[2] * cell_bytes; }

class FieldTrial {
 public:
  FieldTrial(Context& context, int axis)
      : context_(context),
        scratch_(context),
        place_(block_of_cube(context, axis)),
        shape_{place_.count[0] + 4, place_.count[1] + 4, place_.count[2] + 4},
        expected_(bytes_in(shape_) / cell_bytes),
        on_host_(expected_.size()),
        block_(context.device().allocate(bytes_in(shape_))),
        checkpoints_(context.team(), scratch_ / "run", {.keep = 0}) {
    // The halos stay zero, so that a restore into zeros must give back the very same block.
    for (std::int64_t row = 0; row < place_.count[0] * place_.count[1]; ++row) {
      const std::int64_t i = (row / place_.count[1]) + 2, j = (row % place_.count[1]) + 2;
      const std::int64_t start = (((i * shape_[1]) + j) * shape_[2]) + 2;
      for (std::int64_t k = start; k < start + place_.count[2]; ++k) {
        expected_[k] = Noise::at(context.team().rank(), k);
      }
    }
    copy_block(block_.get(), expected_.data());
    checkpoints_.track_distributed("field", block_.get(), f64, shape_, place_,
                                   context.device().stream());
  }

  [[nodiscard]] std::int64_t bytes() const { return bytes_in(place_.global); }

  /// What `save` takes, and every `poll` until the commit.
  double time_stall() {
    remove_on_root(checkpoint());
    const double ms = context_.time([&] { checkpoints_.save(0); });
    double polling = 0;
    for (bool done = false; !done;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      const double start = MPI_Wtime();
      done = checkpoints_.poll();
      polling += MPI_Wtime() - start;
    }
    checkpoints_.wait();
    return ms + (1e3 * largest(polling));
  }

  double time_write() {
    remove_on_root(checkpoint());
    return context_.time([&] {
      checkpoints_.save(0);
      checkpoints_.wait();
    });
  }

  double time_restore() {
    return time_reading("the restored field", [&] { checkpoints_.restore(); });
  }

  double time_hdf5_write() {
    remove_on_root(scratch_ / "plain.h5");
    return context_.time([&] {
      if (context_.on_gpu()) copy_block(on_host_.data(), block_.get());
      write_with_hdf5(scratch_ / "plain.h5", for_hdf5(), place_);
    });
  }

  double time_hdf5_read() {
    return time_reading("the field that HDF5 read", [&] {
      read_with_hdf5(scratch_ / "plain.h5", for_hdf5(), place_);
      if (context_.on_gpu()) copy_block(block_.get(), on_host_.data());
    });
  }

  /// One copy of as many consecutive bytes as the block's interior has, within its own memory's
  /// kind.
  double time_copy() {
    if (!copy_) copy_ = context_.device().allocate(bytes_in(place_.count));
    return context_.time(
        [&] { context_.device().copy(copy_.get(), block_.get(), bytes_in(place_.count)); });
  }

  /// An all-to-all of the block between host memory.
  double time_alltoall() {
    const std::int64_t ranks = context_.team().size();
    const std::int64_t smallest = bytes() / place_.global[0] * (place_.global[0] / ranks);
    const auto count = static_cast<int>(smallest / cell_bytes / ranks);
    return context_.time([&] {
      MPI_Alltoall(expected_.data(), count, MPI_DOUBLE, on_host_.data(), count, MPI_DOUBLE,
                   MPI_COMM_WORLD);
    });
  }

 private:
  [[nodiscard]] std::string checkpoint() const { return scratch_ / "run/step-000000000.h5"; }
  double* for_hdf5() {
    return context_.on_gpu() ? on_host_.data() : static_cast<double*>(block_.get());
  }

  /// Freeing a large file takes long, and is no part of either way to write one.
  void remove_on_root(const std::string& path) {
    if (context_.team().rank() == 0) std::filesystem::remove(path);
  }

  void copy_block(void* to, const void* from) {
    context_.device().copy(to, from, bytes_in(shape_));
    context_.device().wait();
  }

  double time_reading(const std::string& what, const Work& read) {
    std::ranges::fill(on_host_, 0);
    copy_block(block_.get(), on_host_.data());
    const double ms = context_.time(read);
    copy_block(on_host_.data(), block_.get());
    context_.check(on_host_ == expected_, what);
    return ms;
  }

  Context& context_;
  Scratch scratch_;
  Subdomain place_;
  Shape shape_;
  std::vector<double> expected_, on_host_;
  std::shared_ptr<void> block_, copy_;
  Checkpoints checkpoints_;
};

/// The most host memory that any rank holds for snapshots, in MiB.
double staging_mib(const Team& team) {
  const std::vector<MemoryUse> uses = team.memory();
  const auto staging = std::ranges::find(uses, "checkpoint staging", &MemoryUse::purpose);
  return largest(staging != uses.end() ? static_cast<double>(staging->host_bytes) / mib : 0);
}

void race_against_hdf5(Context& context, const std::string& name, std::int64_t bytes,
                       const Contender& lockstep, const Contender& hdf5) {
  if (!context.wants(name)) return;
  if (!has_parallel_hdf5()) return context.report({name, bytes, context.race({lockstep})[0]});
  const auto ms = context.race({lockstep, hdf5});
  context.report({name, bytes, ms[0], {{"parallel_hdf5", ms[1]}}});
}

void run_cut(Context& context, const std::string& cut, int axis) {
  if (!context.wants(cut)) return;
  FieldTrial trial(context, axis);
  if (context.wants(cut + "_stall")) {
    const auto ms =
        context.race({[&] { return trial.time_stall(); }, [&] { return trial.time_copy(); },
                      [&] { return trial.time_alltoall(); }});
    Row row = {cut + "_stall", trial.bytes(), ms[0], {{"copy", ms[1]}}};
    if (axis > 0) row.baselines["alltoall_and_2_copies"] = ms[2] + (2 * ms[1]);
    row.figures["staging_mib"] = staging_mib(context.team());
    context.report(row);
  }
  race_against_hdf5(
      context, cut + "_write", trial.bytes(), [&] { return trial.time_write(); },
      [&] { return trial.time_hdf5_write(); });
  if (!context.wants(cut + "_restore")) return;
  trial.time_write();
  if (has_parallel_hdf5()) trial.time_hdf5_write();
  race_against_hdf5(
      context, cut + "_restore", trial.bytes(), [&] { return trial.time_restore(); },
      [&] { return trial.time_hdf5_read(); });
}

}  // namespace

void field_suite(Context& context) {
  if (!has_parallel_hdf5()) context.skip("parallel_hdf5", "Lockstep was built with a serial HDF5");
  run_cut(context, "slowest", 0);
  run_cut(context, "fastest", 2);
}

}  // namespace lockstep::bench
