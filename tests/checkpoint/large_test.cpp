// Past 2^31 elements in one array, and as many tensors as a model may have.
#include <lockstep/optimizer.hpp>

#include <fmt/format.h>

#include <cstring>

#include "base/shape.hpp"
#include "checkpoint/fixtures.hpp"
#include "support/tensors.hpp"
#include "support/test.hpp"

TEST_LAUNCHES("cpu:1,2 nccl:2 large timeout:600");

namespace lockstep::test {
namespace {

using detail::max_tensors;

BOOST_AUTO_TEST_CASE(an_array_of_more_elements_than_32_bits_count) {
  constexpr std::int64_t count = (std::int64_t{1} << 31) + 12'345;
  constexpr std::int64_t bytes = 2 * count;
  constexpr std::int64_t stretch = 64 * 1000 * 1000;
  const std::shared_ptr<void> memory = allocate(world(), bytes);
  auto* const data = static_cast<std::byte*>(memory.get());
  // Each stretch is the same noise from another start, which is much quicker to make.
  const Bytes pattern = noise(1, stretch + 1000);
  const auto fill = [&](int shift) {
    for (std::int64_t at = 0; at < bytes; at += stretch) {
      world().copy(data + at, &pattern[shift + (at / stretch)], std::min(stretch, bytes - at));
    }
  };

  Checkpoints checkpoints(world(), folder(), {.staging_bytes = 256 << 20});
  checkpoints.track_array("table", data, bf16, {count});
  fill(0);
  checkpoints.save(1);
  fill(500);
  BOOST_TEST(checkpoints.restore());

  Bytes found(stretch);
  for (std::int64_t at = 0; at < bytes; at += stretch) {
    const std::int64_t length = std::min(stretch, bytes - at);
    world().copy(found.data(), data + at, length);
    BOOST_TEST(std::memcmp(found.data(), &pattern[at / stretch], length) == 0, "from byte " << at);
  }
  CheckpointFile(folder()).read("/arrays/table", found.data(), count - 4, 4);
  BOOST_TEST(std::memcmp(found.data(), &pattern[(bytes / stretch) + (bytes % stretch) - 8], 8) ==
             0);
}

BOOST_AUTO_TEST_CASE(a_model_of_the_most_tensors_with_adam) {
  std::vector<Tensor> list;
  list.reserve(max_tensors);
  for (int i = 0; i < max_tensors; ++i) list.push_back(parameter(fmt::format("w{}", i), f32, {3}));
  Replica model(world(), list);
  Optimizer optimizer(model, Adam{});
  Checkpoints checkpoints(world(), folder());
  checkpoints.track(model, optimizer);

  const Tensors tensors(world(), model);
  for (TensorId id = 0; id < max_tensors; id += 997) tensors.fill_values(id, id);
  checkpoints.save(1);
  checkpoints.save(2);
  for (TensorId id = 0; id < max_tensors; id += 997) tensors.fill_values(id, -1);
  BOOST_TEST(checkpoints.restore());
  for (TensorId id = 0; id < max_tensors; id += 997) BOOST_TEST(all_are(tensors.values(id), id));
}

}  // namespace
}  // namespace lockstep::test
