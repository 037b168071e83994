// The jobs that the Python tests launch:
//
//   sample FOLDER               saves one of everything, or restores that and saves it again
//   train FOLDER [RANK CALL N]  RANK dies at its Nth CALL in the second save
//   solve FOLDER [RANK CALL N]  the same for a field, particles and a generator
//   rewind FOLDER STEP [RANK CALL N]  rewinds, or starts afresh if STEP is "fresh"
//   load FOLDER [FILE HOW]...   loads each file, and saves the result as a checkpoint
//   outlive FOLDER              finalises MPI with a save in flight
//   lose FOLDER END CAUSE       the destructor or MPI_Finalize meets a full disk or a late rank
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/lockstep.hpp>

#include <cerrno>
#include <cmath>
#include <csignal>
#include <optional>

#include "checkpoint/file_calls.hpp"
#include "support/tensors.hpp"

namespace lockstep::test {
namespace {

using Arguments = std::span<const std::string>;

/// Small whole numbers, which every type holds exactly.
void fill_with_ramps(Team& team, Replica& model) {
  const Tensors tensors(team, model);
  for (TensorId id = 0; id < model.size(); ++id) {
    const int start = model.tensor(id).kind() == TensorKind::rank_state ? team.rank() : 0;
    tensors.set_values(
        id, tabulate(model.tensor(id).count(), [&](std::int64_t i) { return (start + i) % 101; }));
  }
  model.changed();
}

void sample(Team& team, const std::string& folder) {
  Replica model(team, {parameter("fc1.weight", f32, {40, 30}), parameter("fc1.bias", bf16, {40}),
                       parameter("a/b%", f64, {}), buffer("half", f16, {5}),
                       buffer("brain", bf16, {5}), buffer(".", u8, {70'000}),
                       buffer("größe", i64, {2, 0}), rank_state("random", u32, {3})});
  Replica critic(team, {parameter("fc1.weight", f32, {2})});
  Optimizer optimizer(model, Adam{.lr = 0.25});
  Sampler sampler(team, {.samples = 100, .batch = 30, .seed = 3});
  double best = 0;
  std::string notes;
  Checkpoints checkpoints(team, folder);
  checkpoints.track(model, optimizer, sampler);
  checkpoints.track_under("critic", critic);
  checkpoints.track_value("best", best);
  checkpoints.track_text("notes", notes);

  if (!checkpoints.restore()) {
    fill_with_ramps(team, model);
    fill_with_ramps(team, critic);
    sampler.next();
    Tensors(team, model).backward(2, {.index = team.rank()});
    optimizer.step();
    best = 0.875;
    notes = "naïve\n";
  }
  checkpoints.save(checkpoints.step() < 0 ? 7 : checkpoints.step() + 1);
  checkpoints.wait();
}

/// DEATH is RANK CALL N. While the result lives, that rank dies at its Nth such call.
std::unique_ptr<Intercept> arrange_death(const Team& team, Arguments death) {
  if (death.empty() || team.rank() != std::stoi(death[0])) return nullptr;
  return std::make_unique<Intercept>([=, left = std::stoi(death[2])](const FileCall& call) mutable {
    return call.name == death[1] && --left == 0 ? std::raise(SIGKILL) : 0;
  });
}

void train(Team& team, const std::string& folder, Arguments death) {
  constexpr int steps = 9;
  constexpr int steps_a_save = 3;
  Replica model(team, {parameter("w", f32, {300, 300}), parameter("b", f32, {300})});
  Optimizer optimizer(model, AdamW{.lr = 0.01}, {.shard = Sharding::on});
  Checkpoints checkpoints(team, folder, {.keep = 1});
  checkpoints.track(model, optimizer);
  if (!checkpoints.restore()) fill_with_ramps(team, model);
  if (team.rank() == 0) fmt::print("from step {}\n", optimizer.steps());

  std::unique_ptr<Intercept> reaper;
  while (optimizer.steps() < steps) {
    const auto gradient = static_cast<double>(team.rank() + (optimizer.steps() % 4) - 1);
    Tensors(team, model).backward(gradient, {.index = team.rank()});
    optimizer.step();
    if (optimizer.steps() % steps_a_save != 0) continue;
    if (!death.empty() && optimizer.steps() == 2 * steps_a_save) {
      checkpoints.wait();
      reaper = arrange_death(team, death);
    }
    checkpoints.save(optimizer.steps());
  }
  checkpoints.wait();
}

/// At step s, cell i of the field is i + s. Each step ages every particle, and adds one on the last
/// rank. Step 3 has the best score. test_solver.py has the same formulas.
void solve(Team& team, const std::string& folder, Arguments death) {
  constexpr std::int64_t rows = 150, columns = 301, steps = 4;
  const std::int64_t first = columns * team.rank() / team.size();
  const std::int64_t width = (columns * (team.rank() + 1) / team.size()) - first;
  std::vector<double> field((rows + 2) * (width + 2));
  std::vector<std::int32_t> ages;
  std::string generator(team.rank(), 'g');
  Checkpoints checkpoints(team, folder, {.keep = 3});
  checkpoints.track_distributed("field", field.data(), f64, {rows + 2, width + 2},
                                {.global = {rows, columns}, .first = {0, first}, .halo = {1, 1}});
  checkpoints.track_rows("ages", ages);
  checkpoints.track_rank_bytes("generator", generator);
  const bool restored = checkpoints.restore();
  if (team.rank() == 0) fmt::print("from step {}\n", checkpoints.step());
  for (std::int64_t i = 0; !restored && i < rows * width; ++i) {
    const std::int64_t row = i / width, column = i % width, cell = (row * columns) + first + column;
    field[((row + 1) * (width + 2)) + column + 1] = static_cast<double>(cell);
  }

  for (std::int64_t step = restored ? checkpoints.step() + 1 : 1; step <= steps; ++step) {
    for (double& cell : field) ++cell;
    for (std::int32_t& age : ages) ++age;
    if (team.rank() == team.size() - 1) ages.push_back(0);
    const auto reaper = step == 3 ? arrange_death(team, death) : nullptr;
    checkpoints.save(step, std::abs(static_cast<double>(step) - 3));
    checkpoints.wait();
  }
}

void rewind(Team& team, const std::string& folder, const std::string& step, Arguments death) {
  std::optional<Checkpoints> checkpoints;
  if (step != "fresh") checkpoints.emplace(team, folder);
  const auto reaper = arrange_death(team, death);
  if (step != "fresh") return checkpoints->rewind(std::stoi(step));
  checkpoints.emplace(team, folder, CheckpointOptions{.fresh = true});
}

/// HOW is "strict", "partial", or the group to load from.
void load(Team& team, const std::string& folder, Arguments requests) {
  Replica model(team,
                {parameter("fc1.weight", f32, {7, 301, 299}), parameter("fc1.bias", bf16, {7}),
                 parameter("fc2.weight", f64, {3, 7}), buffer("norm/count", i64, {})});
  Optimizer optimizer(model, SGD{}, {.shard = Sharding::on});
  const Tensors tensors(team, model);
  Checkpoints checkpoints(team, folder, {.keep = 0});
  checkpoints.track(model);
  // What a forward pass would read, as against the master.
  checkpoints.track_array("bias", model.values(1), bf16, {7});

  for (std::int64_t i = 0; 2 * i < std::ssize(requests); ++i) {
    for (TensorId id = 0; id < model.size(); ++id) tensors.fill_values(id, -1);
    model.changed();
    const std::string& how = requests[(2 * i) + 1];
    const LoadOptions options = {
        .strict = how != "partial",
        .group = how == "partial" || how == "strict" ? nullptr : how.c_str()};
    std::string outcome;
    try {
      outcome = fmt::format("lacks [{}]",
                            fmt::join(load_parameters(team, model, requests[2 * i], options), ","));
    } catch (const Error& error) {
      outcome = error.what();
    }
    if (team.rank() == 0) fmt::print("{}\f\n", outcome);
    checkpoints.save(i);
  }
  checkpoints.wait();
}

void outlive(Team& team, const std::string& folder) {
  int answer = 42;
  Checkpoints checkpoints(team, folder);
  checkpoints.track_value("answer", answer);
  checkpoints.save(1);
  MPI_Finalize();
}

void lose(Team& team, const std::string& folder, const std::string& end, const std::string& cause) {
  const Intercept disk(
      [&](const FileCall& call) { return cause == "disk" && call.on_temporary() ? ENOSPC : 0; });
  // Rank 1 is late for as long as rank 0 waits, so no timing decides the outcome.
  const auto be_late = [&] {
    if (cause == "deadline") MPI_Barrier(MPI_COMM_WORLD);
  };
  std::optional<Checkpoints> checkpoints(std::in_place, team, folder);
  checkpoints->save(1);
  if (end == "finalize") MPI_Finalize();
  if (team.rank() > 0) be_late();
  checkpoints.reset();
  if (team.rank() == 0) be_late();
}

int run_job(const std::vector<std::string>& words) {
  try {
    Team team(MPI_COMM_WORLD);
    const std::string& folder = words.at(2);
    if (words[1] == "sample") sample(team, folder);
    if (words[1] == "train") train(team, folder, Arguments(words).subspan(3));
    if (words[1] == "solve") solve(team, folder, Arguments(words).subspan(3));
    if (words[1] == "rewind") rewind(team, folder, words.at(3), Arguments(words).subspan(4));
    if (words[1] == "outlive") outlive(team, folder);
    if (words[1] == "lose") lose(team, folder, words.at(3), words.at(4));
    if (words[1] == "load") load(team, folder, Arguments(words).subspan(3));
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return EXIT_FAILURE;
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace lockstep::test

int main(int argc, char** argv) {
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
  const int status = lockstep::test::run_job({argv, argv + argc});
  int finalized = 0;
  MPI_Finalized(&finalized);
  if (finalized == 0) MPI_Finalize();
  return status;
}
