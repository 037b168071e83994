#include "device/launcher.hpp"

#include <cstring>

namespace lockstep::detail::inline device {

void Launcher::write(void* to, const void* from, std::int64_t bytes, Stream stream) {
  for (std::int64_t done = 0; done < bytes; done += Write::capacity) {
    Write kernel{advance(to, done), std::min(bytes - done, Write::capacity), {}};
    std::memcpy(kernel.bytes.data(), advance(from, done), kernel.count);
    launch(kernel, 1, stream);
  }
}

void Launcher::copy(std::span<const ArrayCopy> copies, Stream stream) {
  while (!copies.empty()) {
    const auto batch = copies.first(std::min<std::size_t>(copies.size(), CopyArrays::capacity));
    CopyArrays kernel{};
    std::ranges::copy(batch, kernel.copies.begin());
    std::int64_t jobs = 0;
    for (std::size_t index = 0; index < batch.size(); ++index) {
      jobs += jobs_for(batch[index].bytes, CopyArrays::bytes_a_job);
      kernel.end_jobs[index] = jobs;
    }
    launch(kernel, jobs, stream);
    copies = copies.subspan(batch.size());
  }
}

void Launcher::add(std::span<const Addition> additions, std::int64_t count, DType type,
                   Stream stream) {
  while (!additions.empty()) {
    const auto batch = additions.first(std::min<std::size_t>(additions.size(), Add::capacity));
    Add kernel{count, type, static_cast<int>(batch.size()), {}};
    std::ranges::copy(batch, kernel.additions.begin());
    launch(kernel, jobs_for(count), stream);
    additions = additions.subspan(batch.size());
  }
}

}  // namespace lockstep::detail::inline device
