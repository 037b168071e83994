// Values: where they live, and how they get from one rank to the others.
#include <fmt/format.h>
#include <sys/resource.h>

#include "support/checks.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"
#include "support/world.hpp"

TEST_LAUNCHES("cpu:1 shm:2,3,8 mpi:2,5 two-hosts:4 cuda:1 nccl:1,2,4 staged:3");

namespace lockstep::test {
namespace {

constexpr std::int64_t mebibyte = 1 << 20;

/// Exact in every element type, and different for each rank and tensor.
Numbers pattern(const Tensor& tensor, TensorId id, int owner) {
  return tabulate(tensor.count(), [&](std::int64_t i) { return (i + 7 * id + 13 * owner) % 101; });
}

std::int64_t peak_resident_bytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

BOOST_AUTO_TEST_SUITE(replication)

BOOST_AUTO_TEST_CASE(describes_its_tensors_and_starts_at_zero) {
  Replica model(world(), {parameter("fc/weight", bf16, {3, 5}).gradient_as(f32),
                          buffer("größe", i64, {}), parameter("bias", f64, {2})});
  const Tensors tensors(world(), model);
  BOOST_TEST(model.size() == 3);
  BOOST_TEST(model.find("größe") == 1);
  BOOST_TEST(model.tensor(0).count() == 15);
  BOOST_TEST(model.tensor(1).count() == 1);
  BOOST_TEST(model.gradient<float>(0) == model.gradient(0));
  BOOST_TEST(model.values<double>(2) == model.values(2));
  for (const TensorId id : {0, 1, 2}) BOOST_TEST(all_are(tensors.values(id), 0));
  for (const TensorId id : {0, 2}) BOOST_TEST(all_are(tensors.gradient(id), 0));
  BOOST_TEST(tensors.loss_scale() == 1);
}

BOOST_AUTO_TEST_CASE(copies_every_kind_and_type_in_place_from_any_root) {
  const Array adopted(world(), f32, filled(1001, 0));
  const Array adopted_bytes(world(), u8, filled(3, 0));
  Replica model(world(),
                {parameter("scalar", f32, {}), parameter("large", f64, {150'001}),
                 parameter("empty", f32, {4, 0}), parameter("frozen", f16, {33}).frozen(),
                 parameter("adopted", f32, {1001}).at(adopted.data()),
                 table("table", bf16, {9, 7}, 4), buffer("bytes", u8, {3}).at(adopted_bytes.data()),
                 buffer("counts", i64, {5}), rank_state("own", u32, {6})});
  const Tensors tensors(world(), model);
  const void* large = model.values(1);

  for (int root = 0; root < size(); ++root) {
    for (TensorId id = 0; id < model.size(); ++id) {
      tensors.set_values(id, pattern(model.tensor(id), id, rank()));
    }
    model.replicate(root);
    for (TensorId id = 0; id < model.size(); ++id) {
      const int owner = id == model.find("own") ? rank() : root;
      BOOST_TEST(equal(tensors.values(id), pattern(model.tensor(id), id, owner)));
    }
    BOOST_TEST(equal(adopted.numbers(), tensors.values(4)));
    BOOST_TEST(equal(adopted_bytes.numbers(), tensors.values(6)));
  }
  BOOST_TEST(model.values(1) == large);
  BOOST_TEST(model.values(4) == adopted.data());
}

BOOST_AUTO_TEST_CASE(copies_many_small_tensors_and_not_the_gaps_between_them) {
  constexpr int count = 300;
  const Array flat(world(), f32, filled(4 * count, rank()));
  std::vector<Tensor> list;
  list.reserve(count);
  for (int i = 0; i < count; ++i) {
    list.push_back(parameter(fmt::format("p{}", i), f32, {3}).at(flat.data(4 * i)));
  }
  Replica model(world(), list);
  model.replicate(size() - 1);
  BOOST_TEST(equal(flat.numbers(), tabulate(4 * count, [](std::int64_t i) {
                     return i % 4 == 3 ? rank() : size() - 1;
                   })));
}

BOOST_AUTO_TEST_CASE(makes_no_copy_of_a_large_tensor_beside_a_tiny_one) {
  if (size() > 3) return skip("takes 128 MiB a rank");
  constexpr std::int64_t count = 32 * mebibyte;
  const std::shared_ptr<void> large = allocate(world(), 4 * count);
  // Touching all of it raises the peak, so that any copy would raise it again.
  const Array chunk(world(), f32, filled(count / 128, rank() + 1));
  for (std::int64_t first = 0; first < count; first += chunk.count()) {
    world().copy(static_cast<float*>(large.get()) + first, chunk.data(), 4 * chunk.count());
  }
  const std::int64_t held_before = held(world());
  const std::int64_t peak_before = peak_resident_bytes();

  Replica model(world(), {buffer("tiny", f32, {1}), buffer("large", f32, {count}).at(large.get())});
  model.replicate();
  BOOST_TEST(all_are(load(world(), model.values<float>(1) + count - 9, f32, 9), 1));
  BOOST_TEST(held(world()) - held_before <= 32 * mebibyte);
  if (!on_gpu()) BOOST_TEST(peak_resident_bytes() - peak_before <= 32 * mebibyte);
}

BOOST_AUTO_TEST_CASE(reports_memory_by_purpose_alike_on_every_rank) {
  const std::int64_t before = held(world()) - held(world(), "transport");
  {
    const Replica model(world(), {parameter("a", f32, {mebibyte}), buffer("b", u8, {mebibyte})});
    BOOST_TEST(held(world(), "values") / mebibyte == 5);
    BOOST_TEST(held(world(), "gradients") / mebibyte == 4);
    std::int64_t most = held(world());
    world().allreduce(&most, 1, Op::max);
    BOOST_TEST(held(world()) == most);
  }
  BOOST_TEST(held(world()) - held(world(), "transport") == before);
}

BOOST_AUTO_TEST_CASE(buffers_are_broadcast_or_averaged_and_nothing_else_is) {
  Replica model(world(), {parameter("weight", f32, {5}), buffer("mean", f32, {70'001}),
                          buffer("half", bf16, {3}), buffer("wide", f64, {2}),
                          buffer("batches", i64, {}), rank_state("own", f32, {2})});
  const Tensors tensors(world(), model);
  const auto diverge = [&] {
    for (TensorId id = 0; id < model.size(); ++id) tensors.fill_values(id, rank() + 1);
  };
  diverge();
  model.broadcast_buffers(size() - 1);
  for (const TensorId id : {1, 2, 3, 4}) BOOST_TEST(all_are(tensors.values(id), size()));
  for (const TensorId id : {0, 5}) BOOST_TEST(all_are(tensors.values(id), rank() + 1));

  diverge();
  model.average_buffers();
  for (const TensorId id : {1, 2, 3}) {
    BOOST_TEST(all_are(tensors.values(id), (size() + 1) / 2.0, 1e-6));
  }
  BOOST_TEST(all_are(tensors.values(4), 1));
  for (const TensorId id : {0, 5}) BOOST_TEST(all_are(tensors.values(id), rank() + 1));
}

BOOST_AUTO_TEST_CASE(the_average_of_large_half_precision_buffers_does_not_overflow) {
  Replica model(world(), {buffer("variance", f16, {9})});
  const Tensors tensors(world(), model);
  tensors.fill_values(0, 60'000);
  model.average_buffers();
  BOOST_TEST(all_are(tensors.values(0), 60'000));
}

BOOST_AUTO_TEST_SUITE_END()

}  // namespace
}  // namespace lockstep::test
