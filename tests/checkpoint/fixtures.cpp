#include "checkpoint/fixtures.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <sstream>

namespace lockstep::test {
namespace {

constexpr std::int64_t weight_bytes = (8 * block) + 100;

std::string contents_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

}  // namespace

Bytes noise(int seed, std::int64_t count, std::int64_t first) {
  Bytes bytes(count);
  for (std::int64_t i = 0; i < count; ++i) {
    std::uint64_t bits = (first + i + (std::uint64_t{0x1234567} * seed)) * 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 29)) * 0xbf58476d1ce4e5b9;
    bytes[i] = static_cast<std::byte>(bits >> 56);
  }
  return bytes;
}

Blob::Blob(Team& team, std::int64_t bytes, Memory memory, std::int64_t first)
    : team_(&team), bytes_(bytes), first_(first), memory_(allocate(team, bytes + 1, memory)) {}

void Blob::fill(int seed) const {
  if (bytes_ > 0) team_->copy(data(), noise(seed, bytes_, first_).data(), bytes_);
}

bool Blob::holds(int seed) const {
  Bytes found(bytes_);
  if (bytes_ > 0) team_->copy(found.data(), data(), bytes_);
  return found == noise(seed, bytes_, first_);
}

Item& Item::add(detail::SavedArray array, Memory memory) {
  using enum detail::Distribution;
  const std::int64_t width = size_of(array.type);
  const std::int64_t total =
      std::accumulate(array.shape.begin(), array.shape.end(), width, std::multiplies<>());
  const int salt = (1000 * static_cast<int>(own_->saved.size())) +
                   (array.distribution == per_rank ? 100 * team_->rank() : 0);
  const auto hold = [&](std::int64_t first, std::int64_t bytes) {
    blobs_.emplace_back(Blob(*team_, bytes, memory, first), salt);
    array.extents.push_back({first / width, bytes / width, blobs_.back().first.data()});
  };
  if (array.distribution == sharded) {
    for (std::int64_t first = (team_->size() - 1 - team_->rank()) * block; first < total;
         first += team_->size() * block) {
      hold(first, std::min(block, total - first));
    }
  } else {
    hold(0, total);
  }
  own_->saved.push_back(std::move(array));
  return *this;
}

void Item::fill(int seed) const {
  for (const auto& [blob, salt] : blobs_) blob.fill(seed + salt);
}

bool Item::holds(int seed) const {
  return std::ranges::all_of(
      blobs_, [&](const auto& part) { return part.first.holds(seed + part.second); });
}

Run::Run(Team& team, const CheckpointOptions& options)
    : weights(team, weight_bytes), checkpoints(team, folder(), options) {
  weights.fill(0);
  checkpoints.track_array("weights", weights.data(), u8, {weights.bytes()});
}

void Run::save(int step) {
  weights.fill(step);
  checkpoints.save(step);
}

void Run::commit(int step) {
  save(step);
  checkpoints.wait();
}

std::string folder() { return scratch() / "my run é"; }
std::string file_of(int step) { return fmt::format("{}/step-{:09}.h5", folder(), step); }

Names listing() {
  Names names;
  MPI_Barrier(MPI_COMM_WORLD);
  for (const auto& entry : std::filesystem::directory_iterator(folder())) {
    names.insert(entry.path().filename());
  }
  MPI_Barrier(MPI_COMM_WORLD);
  names.erase(".lockstep-lock");
  return names;
}

void on_root(const std::function<void()>& action) {
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank() == 0) action();
  MPI_Barrier(MPI_COMM_WORLD);
}

void on_first_ranks(int ranks, const std::function<void(Team&)>& action) {
  if (ranks == size()) {
    action(world());
  } else {
    Team team = split_world(rank() < ranks ? 0 : 1 + rank());
    if (rank() < ranks) action(team);
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

void flip_bit(const std::string& path, std::int64_t byte, int bit) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int value = file.seekg(byte).get();
  file.seekp(byte).put(static_cast<char>(value ^ (1 << bit)));
}

void damage_weights(int step) {
  on_root([&] {
    const Bytes end = noise(step, 32, weight_bytes - 32);
    const std::string_view wanted(reinterpret_cast<const char*>(end.data()), end.size());
    flip_bit(file_of(step), static_cast<std::int64_t>(contents_of(file_of(step)).find(wanted)));
  });
}

}  // namespace lockstep::test
