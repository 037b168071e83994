// The optimizers on several GPUs, whose memory the host cannot touch and whose work comes later.
#include "stand_in/fixtures.hpp"

namespace lockstep::stand_in {
namespace {

/// One parameter of several blocks, which starts at 0.
struct Vector {
  static constexpr std::int64_t count = 50'000;

  explicit Vector(Team& on)
      : team(on), model(team, {parameter("x", f32, {count})}, {.stream = stream.get()}) {}

  /// The gradient and the loss of half the squared distance from `goal`.
  void backward(float goal) {
    model.begin();
    launch(stream.get(), [goal, x = model.values<float>(0), gradient = model.gradient<float>(0),
                          loss = model.loss_slot()] {
      for (std::int64_t i = 0; i < count; ++i) {
        gradient[i] += x[i] - goal;
        *loss += (x[i] - goal) * (x[i] - goal) / 2;
      }
    });
    model.ready(0);
  }

  [[nodiscard]] bool is_everywhere(float number) {
    std::vector<float> values(count);
    team.copy(values.data(), model.values(0), count * size_of(f32), stream.get());
    return std::ranges::count(values, number) == count;
  }

  Team& team;
  std::shared_ptr<CUstream_st> stream = make_stream();
  Replica model;
};

BOOST_FIXTURE_TEST_SUITE(optimizers, FreshMachine)

BOOST_AUTO_TEST_CASE(a_schedule_an_average_and_a_limit_advance_inside_a_graph) {
  Team team(MPI_COMM_SELF, {.gpu = 0});
  Vector x(team);
  Optimizer optimizer(x.model, SGD{.lr = 0.5}, {.ema = 0.5, .skip_above = 1e4});
  optimizer.set_schedule(Constant{.warmup = 2});
  Graph ordinary, spike;
  capture(x.stream.get(), ordinary, [&] { x.backward(16), optimizer.step(); });
  capture(x.stream.get(), spike, [&] { x.backward(1e6), optimizer.step(); });
  for (const Graph* graph : {&spike, &ordinary, &spike, &ordinary}) {
    replay(*graph, x.stream.get());
    optimizer.replayed();
  }
  BOOST_TEST(x.is_everywhere(10));
  optimizer.use_average();
  BOOST_TEST(x.is_everywhere(6));
}

BOOST_AUTO_TEST_CASE(settings_a_limit_and_the_latest_results_do_not_wait_for_the_stream) {
  Team team(split(test::rank() / 3), {.timeout = 60});
  Vector x(team);
  Optimizer optimizer(x.model, SGD{.lr = 1},
                      {.shard = Sharding::on, .ema = 0.5, .skip_above = 1e4});
  x.backward(2), optimizer.step();
  const double loss = x.model.loss();
  {
    const LongKernel busy(x.stream.get());
    optimizer.set_schedule(Constant{.warmup = 4});
    x.backward(1e6), optimizer.step();
    x.backward(0), x.model.assess(), optimizer.skip();
    x.backward(6), optimizer.step();
    BOOST_TEST(x.model.latest().step == 1);
    BOOST_TEST(x.model.latest().loss == loss);
  }
  BOOST_TEST(x.is_everywhere(4));
  BOOST_TEST(x.model.latest().step == 4);
  BOOST_TEST(x.model.latest().skipped_steps == 2);
}

BOOST_AUTO_TEST_CASE(a_custom_rule_connects_its_ranks_in_set_up_and_works_on_the_stream) {
  Team team(split(test::rank() / 3), {.timeout = 60});
  Vector x(team);
  const auto descend = [&](const std::vector<OwnedTensor>& owned) {
    launch(x.stream.get(), [tensor = owned.front()] {
      for (std::int64_t i = 0; i < Vector::count; ++i) {
        static_cast<float*>(tensor.values)[i] -= static_cast<float*>(tensor.gradient)[i];
        static_cast<float*>(tensor.slots[0])[i] += 1;
      }
    });
  };
  Optimizer optimizer(x.model, CustomRule{descend, {"count"}}, {.ema = 0.5});
  const std::set<int> connected = record().peers;
  std::vector<float> counts(Vector::count, 3);
  optimizer.write_slot(0, "count", counts.data(), Vector::count);
  x.backward(8), optimizer.step();
  BOOST_TEST(x.is_everywhere(8));
  BOOST_TEST((record().peers == connected));
  optimizer.read_slot(0, "count", counts.data(), Vector::count);
  BOOST_TEST(std::ranges::count(counts, 4) == Vector::count);
  optimizer.use_average();
  BOOST_TEST(x.is_everywhere(4));
}

BOOST_AUTO_TEST_CASE(lbfgs_stops_at_a_bound) {
  Team team(split(test::rank() / 3), {.timeout = 60});
  Vector x(team);
  Lbfgs lbfgs(x.model);
  lbfgs.set_bounds(0, -1, 3);
  while (lbfgs.next()) x.backward(8), lbfgs.step();
  BOOST_TEST(x.is_everywhere(3));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::stand_in
