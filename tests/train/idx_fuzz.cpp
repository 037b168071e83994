// Reads any bytes as an IDX file, and takes what comes out as samples and as labels.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "../../examples/train/input/idx.hpp"
#include "../../examples/train/input/samples.hpp"

namespace {

void expect(bool promise) {
  if (!promise) std::abort();
}

void pair_up(const train::Array& inputs, const train::Array& labels) {
  try {
    const auto axis =
        train::needs_last_axis(inputs, labels) ? train::SampleAxis::last : train::SampleAxis::first;
    const train::Samples samples = train::make_samples(inputs, labels, axis);
    expect(std::ssize(samples.bytes) + std::ssize(samples.floats) ==
           samples.count() * samples.features);
    expect(std::ranges::all_of(
        samples.labels, [](auto label) { return label >= 0 && label < train::max_classes; }));
  } catch (const train::InputError&) {
    // A refusal is a right answer.
  }
}

train::Array zeros(std::int64_t count) {
  return {.shape = {count}, .bytes = std::vector<std::uint8_t>(count)};
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const int file = memfd_create("idx", 0);
  expect(ftruncate(file, 0) == 0 && pwrite(file, data, size, 0) == static_cast<ssize_t>(size));
  try {
    const train::Array array = train::read_idx("/proc/self/fd/" + std::to_string(file));
    expect(std::ssize(array.bytes) + std::ssize(array.floats) == train::element_count(array, 1));
    for (const std::int64_t count : {array.shape.front(), array.shape.back()}) {
      pair_up(array, zeros(count));
      pair_up(zeros(count), array);
    }
  } catch (const train::InputError&) {
    // A refusal is a right answer.
  }
  return 0;
}
