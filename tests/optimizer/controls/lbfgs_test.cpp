#include "optimizer/controls/toy.hpp"
#include "support/dice.hpp"

namespace lockstep::test {
namespace {

/// Returns the loss, and sets the gradient.
using Objective = std::function<double(const Numbers& x, Numbers& gradient)>;

/// Rosenbrock's valley, once for each pair of elements. Its minimum is at 1.
double valleys(const Numbers& x, Numbers& gradient) {
  double loss = 0;
  for (std::size_t i = 0; i + 1 < x.size(); i += 2) {
    const double wall = x[i + 1] - (x[i] * x[i]), floor = 1 - x[i];
    loss += (100 * wall * wall) + (floor * floor);
    gradient[i] = (-400 * wall * x[i]) - (2 * floor);
    gradient[i + 1] = 200 * wall;
  }
  return loss;
}

struct Problem {
  Problem(Team& on, const Numbers& start, Objective function, const LbfgsOptions& options = {},
          DType type = f64)
      : team(on),
        model(team, {parameter("x", type, {std::ssize(start)})},
              {.result = Reduction::sum, .reproducible = true}),
        lbfgs(model, options),
        objective(std::move(function)) {
    tensors.set_values(0, start);
  }

  /// The last rank has the only grain.
  void evaluate() {
    if (team.rank() != team.size() - 1) return;
    Numbers gradient = filled(model.tensor(0).count(), 0);
    model.begin();
    model.add_loss(objective(tensors.values(0), gradient));
    tensors.add(0, gradient);
  }

  Numbers solve(std::int64_t evaluations = 500) {
    while (lbfgs.evaluations() < evaluations && lbfgs.next()) evaluate(), lbfgs.step();
    return tensors.values(0);
  }

  Team& team;
  Replica model;
  Tensors tensors{team, model};
  Lbfgs lbfgs;
  Objective objective;
};

BOOST_AUTO_TEST_SUITE(lbfgs)

BOOST_AUTO_TEST_CASE(it_finds_the_end_of_rosenbrocks_valley) {
  for (const DType type : {f64, f32}) {
    Problem problem(world(), {-1.2, 1}, valleys, {}, type);
    BOOST_TEST(all_are(problem.solve(), 1, 1e-3));
    BOOST_TEST(problem.lbfgs.evaluations() < 60);
    BOOST_TEST(problem.lbfgs.loss() < 1e-7);
    BOOST_TEST(!problem.lbfgs.next());
  }
}

BOOST_AUTO_TEST_CASE(its_bits_depend_neither_on_the_ranks_nor_on_a_resume_in_mid_search) {
  const Numbers start = tabulate(40'000, [](auto i) { return Dice(i).uniform(-1, 1); });
  const auto leg = [&](Team& team, std::int64_t evaluations, const std::string& folder) {
    Problem problem(team, start, valleys, {.history = 2, .first_move = 1e4});
    problem.lbfgs.set_bounds(0, -1, 0.75);
    Checkpoints checkpoints(team, folder);
    checkpoints.track(problem.lbfgs, problem.model);
    checkpoints.restore();
    const Numbers result = problem.solve(evaluations);
    checkpoints.save(evaluations);
    return std::pair(result, problem.lbfgs.iterations());
  };
  Team alone(MPI_COMM_SELF);
  const std::string folder = scratch() / "parts";
  BOOST_TEST(leg(world(), 2, folder).second == 0);
  if (rank() == 0) leg(alone, 7, folder);
  world().barrier();
  BOOST_TEST((leg(world(), 10, folder) == leg(alone, 10, scratch() / std::to_string(rank()))));
}

// At a minimum within bounds, each element's gradient is zero or presses it against its bound.
BOOST_AUTO_TEST_CASE(random_quadratics_end_within_their_bounds_and_at_their_minimum) {
  constexpr std::int64_t n = 6;
  for (int seed = 0; seed < 5; ++seed) {
    Dice dice(seed);
    const auto draw = [&](std::int64_t count, double least, double most) {
      return tabulate(count, [&](auto /*i*/) { return dice.uniform(least, most); });
    };
    const Numbers matrix = draw(2 * n * n, -1, 1), target = draw(2 * n, -2, 2);
    Numbers lower = draw(n, -0.5, 0), upper = draw(n, 0, 0.5);
    lower[0] = -INFINITY, upper[1] = INFINITY, upper[2] = lower[2];
    const auto least_squares = [&](const Numbers& x, Numbers& gradient) {
      double loss = 0;
      for (std::int64_t row = 0; row < 2 * n; ++row) {
        double error = -target[row];
        for (std::int64_t i = 0; i < n; ++i) error += matrix[(row * n) + i] * x[i];
        for (std::int64_t i = 0; i < n; ++i) gradient[i] += matrix[(row * n) + i] * error;
        loss += error * error / 2;
      }
      for (std::int64_t i = 0; i < n; ++i) BOOST_TEST((x[i] >= lower[i] && x[i] <= upper[i]));
      return loss;
    };
    Problem problem(world(), draw(n, -1, 1), least_squares, {.loss_tolerance = 0});
    problem.lbfgs.set_element_bounds(0, Array(world(), f64, lower).data(), upper.data(), n, f64);
    const Numbers x = problem.solve();
    BOOST_TEST((problem.lbfgs.status() == LbfgsStatus::small_gradient));
    Numbers gradient = filled(n, 0);
    least_squares(x, gradient);
    const auto descend = [&](auto i) { return std::clamp(x[i] - gradient[i], lower[i], upper[i]); };
    BOOST_TEST(near(tabulate(n, descend), x, 1e-5));
  }
}

BOOST_AUTO_TEST_CASE(it_retreats_from_where_the_loss_is_not_finite) {
  const auto barrier = [](const Numbers& x, Numbers& gradient) {
    gradient[0] = 10 - (1 / x[0]);
    return (10 * x[0]) - std::log(x[0]);
  };
  BOOST_TEST(all_are(Problem(world(), {0.5}, barrier, {.first_move = 100}).solve(), 0.1, 1e-5));
  CHECK_ERROR(Problem(world(), {-1}, barrier).solve(), not_finite, "cannot start");
}

BOOST_AUTO_TEST_CASE(a_wrong_gradient_stalls_at_the_best_point_and_a_missing_loss_is_an_error) {
  const auto uphill = [](const Numbers& x, Numbers& gradient) {
    gradient[0] = -2 * x[0];
    return x[0] * x[0];
  };
  Problem problem(world(), {3}, uphill);
  BOOST_TEST(all_are(problem.solve(), 3));
  BOOST_TEST((problem.lbfgs.status() == LbfgsStatus::stalled));
  const auto silent = [&](const Numbers& x, Numbers& gradient) { return 0 * uphill(x, gradient); };
  CHECK_ERROR(Problem(world(), {3}, silent).solve(), invalid_state, "add_loss");
}

BOOST_AUTO_TEST_CASE(it_starts_again_from_new_values_or_bounds_and_leaves_frozen_ones) {
  Problem problem(world(), {-1.2, 1}, valleys);
  problem.solve(5);
  problem.tensors.set_values(0, {1, 1});
  problem.model.changed();
  BOOST_TEST(all_are(problem.solve(), 1));
  BOOST_TEST(problem.lbfgs.evaluations() == 6);
  problem.lbfgs.set_bounds(0, -INFINITY, 0.5);
  BOOST_TEST(near(problem.solve(), {0.5, 0.25}, 1e-5));
  problem.tensors.set_values(0, {7, 7});
  problem.model.freeze(0);
  BOOST_TEST(all_are(problem.solve(), 7));
}

BOOST_AUTO_TEST_CASE(a_finished_run_goes_on_if_its_bounds_are_widened_and_only_then) {
  const auto leg = [](double upper) {
    Problem problem(world(), {-1.2, 1}, valleys, {.gradient_tolerance = 0});
    Checkpoints checkpoints(world(), scratch());
    checkpoints.track(problem.lbfgs, problem.model);
    checkpoints.restore();
    problem.lbfgs.set_bounds(0, -2, upper);
    const Numbers result = problem.solve();
    checkpoints.save(problem.lbfgs.evaluations());
    return std::pair(result, problem.lbfgs.evaluations());
  };
  const auto narrow = leg(0.5);
  BOOST_TEST((leg(0.5) == narrow));
  BOOST_TEST(all_are(leg(2).first, 1, 1e-3));
}

BOOST_AUTO_TEST_CASE(f32_hides_neither_a_short_first_move_nor_a_tiny_bound) {
  const auto bowl = [](const Numbers& x, Numbers& gradient) {
    gradient[0] = x[0] + 1;
    return gradient[0] * gradient[0] / 2;
  };
  Problem problem(world(), {2e11}, bowl, {}, f32);
  problem.lbfgs.set_bounds(0, 1e-50, INFINITY);
  BOOST_TEST(problem.solve()[0] == std::numeric_limits<float>::denorm_min());
}

BOOST_AUTO_TEST_CASE(mistakes_are_refused_on_every_rank) {
  Problem problem(world(), {0, 0}, valleys);
  Lbfgs& lbfgs = problem.lbfgs;
  CHECK_ERROR(Optimizer(problem.model, SGD{}), invalid_state, "already has an optimizer");
  CHECK_ERROR(lbfgs.set_bounds(0, 1, 0), invalid_argument, "no number lies between");
  const std::array<double, 2> lower = {0, is_last_rank() ? NAN : 0.0}, upper = {1, 1};
  CHECK_ERROR(lbfgs.set_element_bounds(0, lower.data(), upper.data(), 2, f64), invalid_argument,
              "element 1 of \"x\"");
  CHECK_ERROR(lbfgs.set_element_bounds(0, lower.data(), upper.data(), 2, f32), invalid_argument,
              "f64[2]");
  if (size() > 1) CHECK_ERROR(lbfgs.set_bounds(0, 0, 1 + rank()), mismatch, "bounds of \"x\"");
  CHECK_ERROR((problem.evaluate(), lbfgs.step()), invalid_state, "without a point");
  CHECK_ERROR((lbfgs.next(), lbfgs.step()), invalid_state, "no grain");
  BOOST_TEST(all_are(problem.solve(), 1, 1e-3));

  Toy toy;
  CHECK_ERROR(Lbfgs{toy.model}, unsupported, "\"narrow\" is bf16");
  CHECK_ERROR(Problem(world(), {0}, valleys, {.history = is_last_rank() ? 0 : 1}), invalid_argument,
              "history");
}

BOOST_AUTO_TEST_CASE(its_history_is_sharded) {
  constexpr std::int64_t count = std::int64_t{16'384} * 6;
  const Problem problem(world(), filled(count, 0), valleys, {.history = 4});
  BOOST_TEST(held(world(), "optimizer state") < (11 * 8 * count / size()) + 10'000);
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
