// Saves GPT-2 and its AdamW state from a running loop, and restores them.
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <lockstep/checkpoints.hpp>
#include <lockstep/optimizer.hpp>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <system_error>

#include "model.hpp"
#include "scratch.hpp"
#include "suites.hpp"

namespace lockstep::bench {
namespace {

/// The times of one save, in milliseconds.
struct Save {
  double stall;    ///< What the call and the step after it take beyond a quiet step.
  double lost;     ///< The same for all steps until the commit.
  double on_disk;  ///< From the call until the step that sees the committed file.
};

double median_of(const std::vector<Save>& saves, double Save::* time) {
  std::vector<double> times(saves.size());
  std::ranges::transform(saves, times.begin(), time);
  return median(times);
}

class SavingLoop {
 public:
  SavingLoop(Context& context, std::string folder)
      : context_(context),
        folder_(std::move(folder)),
        model_(context, gpt2_shapes(context)),
        optimizer_(model_.replica(), AdamW{}),
        activations_(context.device().allocate(2 * model_.bytes())),
        checkpoints_(context.team(), folder_, {.keep = 1}) {
    model_.initialise();
    model_.replica().changed();
    checkpoints_.track(model_.replica(), optimizer_);
  }

  /// The values and both moments.
  [[nodiscard]] std::int64_t bytes() const { return 3 * model_.bytes(); }

  /// From now on a step is the launch of a CUDA graph.
  void capture() {
    launch_ = context_.device().capture([&] { queue_step(); });
  }

  /// What the call and the step after it take beyond a quiet step, the first time.
  double time_first_save() {
    patience_seconds_ = 30;
    return time_save().stall;
  }

  /// Saves, and notes what `time_restore` must bring back.
  void save_for_restore() {
    step();  // The moments start as zeros.
    saved_bits_ = model_.sample_bits();
    const double start = MPI_Wtime();
    checkpoints_.save(optimizer_.steps());
    step();
    next_step_bits_ = model_.sample_bits();
    finish_save(start);
    context_.check(next_step_bits_ != saved_bits_, "the step after the save");
  }

  double time_restore() {
    // Under one constant gradient, the moments of any step would give the same update.
    queue_step(/*backward_passes=*/2);
    context_.device().wait();
    bool restored = false;
    const double ms = context_.time([&] { restored = checkpoints_.restore(); });
    context_.check(restored && model_.sample_bits() == saved_bits_, "the restored model");
    step();
    context_.check(model_.sample_bits() == next_step_bits_, "the step after the restore");
    return ms;
  }

  Save time_save() {
    std::optional<Save> save;
    while (!save) save = time_save_within_patience();
    return *save;
  }

 private:
  // A failed save leaves no file, and only `wait` throws its error. So the loop stops stepping
  // after a while, and waits. If the disk was just slow, the times are incomplete and are dropped.
  std::optional<Save> time_save_within_patience() {
    std::vector<double> quiet(context_.on_gpu() ? 15 : 3);
    for (double& ms : quiet) ms = context_.time([&] { step(); });
    const double quiet_ms = median(quiet);

    const std::int64_t number = optimizer_.steps();
    const std::string file = fmt::format("{}/step-{:09}.h5", folder_, number);
    const double start = MPI_Wtime();
    const double first_ms = context_.time([&] {
      checkpoints_.save(number);
      step();
    });
    double lost = first_ms - quiet_ms;
    while (largest(std::filesystem::exists(file) ? 1 : 0) == 0) {
      if (largest(MPI_Wtime() - start) > patience_seconds_) {
        finish_save(start);
        return {};
      }
      lost += context_.time([&] { step(); }) - quiet_ms;
    }
    const double on_disk = largest(1e3 * (MPI_Wtime() - start));
    finish_save(start);
    return Save{first_ms - quiet_ms, lost, on_disk};
  }

  void finish_save(double start) {
    checkpoints_.wait();
    patience_seconds_ = 2 + 4 * largest(MPI_Wtime() - start);
  }

  void step() {
    if (!launch_) return queue_step();
    launch_();
    optimizer_.replayed();
  }

  // On the GPU, copies stand for the forward and backward passes: about 10 ms on an H100.
  void queue_step(int backward_passes = 1) {
    constexpr int copies = 24;
    auto* activations = static_cast<std::byte*>(activations_.get());
    model_.replica().begin({.index = context_.team().rank()});
    for (int copy = 0; context_.on_gpu() && copy < copies; ++copy) {
      context_.device().copy(activations + model_.bytes(), activations, model_.bytes());
    }
    for (int pass = 0; pass < backward_passes; ++pass) model_.add_gradients();
    model_.ready();
    optimizer_.step();
  }

  Context& context_;
  std::string folder_;
  Model model_;
  Optimizer optimizer_;
  std::shared_ptr<void> activations_;
  Checkpoints checkpoints_;
  Work launch_;
  std::vector<std::uint32_t> saved_bits_, next_step_bits_;
  double patience_seconds_ = 0;
};

// Each rank writes its share to a file of its own, over and over from one buffer.
double time_plain_write(Context& context, const Scratch& scratch, std::int64_t total_bytes) {
  const std::string path = scratch / fmt::format("plain-{}", context.team().rank());
  const std::int64_t bytes = total_bytes / context.team().size();
  std::vector<float> block(mib);
  for (std::int64_t i = 0; i < mib; ++i) block[i] = Noise::at(0, i);

  const auto must = [&](std::int64_t result) {
    if (result < 0) throw std::system_error(errno, std::generic_category(), "cannot write " + path);
    return result;
  };
  const double ms = context.time([&] {
    const int file = static_cast<int>(must(open(path.c_str(), O_WRONLY | O_CREAT, 0600)));
    for (std::int64_t left = bytes; left > 0;) {
      left -= must(write(file, block.data(), std::min(left, mib * float_bytes)));
    }
    must(fsync(file));
    must(close(file));
  });
  std::filesystem::remove(path);
  return ms;
}

constexpr int timed_saves = 3;

void saves_against_plain_write(Context& context, SavingLoop& loop, const Scratch& scratch) {
  std::vector<Save> saves;
  std::vector<double> plain;
  for (int round = 0; round < timed_saves; ++round) {
    saves.push_back(loop.time_save());
    plain.push_back(time_plain_write(context, scratch, loop.bytes()));
  }
  context.report({"save_stall", loop.bytes(), median_of(saves, &Save::stall)});
  context.report({"save_lost", loop.bytes(), median_of(saves, &Save::lost)});
  context.report({"save_on_disk",
                  loop.bytes(),
                  median_of(saves, &Save::on_disk),
                  {{"write_fsync", median(plain)}}});
}

void saves_between_graphs(Context& context, SavingLoop& loop) {
  if (context.team().size() > 1 && context.team().transport() != TransportKind::nccl) {
    return context.skip("captured", "a step on several ranks can be captured only with NCCL");
  }
  loop.capture();
  std::vector<Save> saves(timed_saves);
  for (Save& save : saves) save = loop.time_save();
  context.report({"captured_stall", loop.bytes(), median_of(saves, &Save::stall)});
  context.report({"captured_lost", loop.bytes(), median_of(saves, &Save::lost)});
  // The snapshot takes another path once there is a graph, so it gets a check of its own.
  loop.save_for_restore();
  loop.time_restore();
}

}  // namespace

void checkpoint_suite(Context& context) {
  const Scratch scratch(context);
  SavingLoop loop(context, scratch / "run");
  // The first save also takes memory and lays the file out.
  if (context.wants("first_save"))
    context.report({"first_save", loop.bytes(), loop.time_first_save()});
  loop.save_for_restore();

  if (context.wants("restore")) {
    const auto ms = context.race({[&] { return loop.time_restore(); }});
    context.report({"restore", loop.bytes(), ms[0]});
  }
  if (context.wants("save")) saves_against_plain_write(context, loop, scratch);
  // Last, because a capture changes how all later saves of this optimizer copy its moments.
  if (context.on_gpu() && context.wants("captured")) saves_between_graphs(context, loop);
}

}  // namespace lockstep::bench
