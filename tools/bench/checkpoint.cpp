// Saves GPT-2 and its AdamW state from a running loop, and restores them.
#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <lockstep/checkpoints.hpp>
#include <lockstep/optimizer.hpp>

#include <cerrno>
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

  Save save() {
    std::vector<double> quiet(context_.on_gpu() ? 15 : 3);
    for (double& ms : quiet) ms = context_.time([&] { step(); });
    const double quiet_ms = median(quiet);

    const std::int64_t number = optimizer_.steps();
    const std::string file = fmt::format("{}/step-{:09}.h5", folder_, number);
    saved_value_ = context_.device().read(model_.replica().values<float>(0));
    const double start = MPI_Wtime();
    const double first_ms = context_.time([&] {
      checkpoints_.save(number);
      step();
    });
    double lost = first_ms - quiet_ms;
    while (largest(std::filesystem::exists(file) ? 1 : 0) == 0) {
      lost += context_.time([&] { step(); }) - quiet_ms;
    }
    const double on_disk = largest(1e3 * (MPI_Wtime() - start));
    checkpoints_.wait();
    return {first_ms - quiet_ms, lost, on_disk};
  }

  double time_restore() {
    step();
    context_.device().wait();
    bool restored = false;
    const double ms = context_.time([&] { restored = checkpoints_.restore(); });
    const float value = context_.device().read(model_.replica().values<float>(0));
    context_.check(restored && value == saved_value_, "the restored model");
    return ms;
  }

 private:
  // On the GPU, copies stand for the forward and backward passes: about 10 ms on an H100.
  void step() {
    constexpr int copies = 24;
    auto* activations = static_cast<std::byte*>(activations_.get());
    model_.replica().begin({.index = context_.team().rank()});
    for (int copy = 0; context_.on_gpu() && copy < copies; ++copy) {
      context_.device().copy(activations + model_.bytes(), activations, model_.bytes());
    }
    model_.add_gradients();
    model_.ready();
    optimizer_.step();
  }

  Context& context_;
  std::string folder_;
  Model model_;
  Optimizer optimizer_;
  std::shared_ptr<void> activations_;
  Checkpoints checkpoints_;
  float saved_value_ = 0;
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

}  // namespace

void checkpoint_suite(Context& context) {
  constexpr int rounds = 3;
  const Scratch scratch(context);
  SavingLoop loop(context, scratch / "run");
  loop.save();  // The first also pins memory and lays the file out.

  if (context.wants("save")) {
    std::vector<double> stall, lost, on_disk, plain;
    for (int round = 0; round < rounds; ++round) {
      const Save save = loop.save();
      stall.push_back(save.stall);
      lost.push_back(save.lost);
      on_disk.push_back(save.on_disk);
      plain.push_back(time_plain_write(context, scratch, loop.bytes()));
    }
    context.report({"save_stall", loop.bytes(), median(stall)});
    context.report({"save_lost", loop.bytes(), median(lost)});
    context.report(
        {"save_on_disk", loop.bytes(), median(on_disk), {{"write_fsync", median(plain)}}});
  }
  if (context.wants("restore")) {
    const auto ms = context.race({[&] { return loop.time_restore(); }});
    context.report({"restore", loop.bytes(), ms[0]});
  }
}

}  // namespace lockstep::bench
