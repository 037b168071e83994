#include "checkpoint/save/write_results.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "base/settings.hpp"
#include "base/text.hpp"
#include "checkpoint/format/format.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

enum class Entry : char { checksums, fragment, non_finite, digest, failure };

/// Results climb about one level each step, so the tree is wide: 4,096 ranks need three levels.
constexpr int branches = 16;
constexpr std::int64_t message_bytes = 256 * mib;
constexpr int results_tag = 0;

Task send_results(const Comm& comm, int to, std::string_view packed) {
  const std::array size = {std::int64_t{std::ssize(packed)}};
  Pending announced = comm.send(bytes_of<std::int64_t>(size), to, results_tag);
  for (std::int64_t at = 0; at < size[0]; at += message_bytes) {
    Pending sent = comm.send(packed.substr(at, message_bytes), to, results_tag);
    co_await sent;
  }
  co_await announced;
}

Task receive_results(const Comm& comm, int from, std::string& packed) {
  Pending announced = comm.receive(sizeof(std::int64_t), from, results_tag);
  co_await announced;
  const std::int64_t size = announced.values<std::int64_t>()[0];
  for (std::int64_t at = 0; at < size; at += message_bytes) {
    Pending received = comm.receive(std::min(message_bytes, size - at), from, results_tag);
    co_await received;
    packed += received.bytes();
  }
}

}  // namespace

void WriteResults::add_checksums(std::int64_t first, const std::vector<std::uint64_t>& checksums) {
  packer_(Entry::checksums, first, checksums);
}

void WriteResults::add_fragment(std::int64_t block, std::int64_t offset, std::string_view bytes) {
  packer_(Entry::fragment, block, offset, bytes);
}

void WriteResults::add_non_finite(std::int64_t array) { packer_(Entry::non_finite, array); }

void WriteResults::add_digest(int rank, std::int64_t array, std::uint64_t digest) {
  packer_(Entry::digest, rank, array, digest);
}

void WriteResults::add_failure(int rank, const Error& error) {
  packer_(Entry::failure, rank, std::string_view(encode_error(error)));
}

Task gather_results(const Comm& comm, std::string& results) {
  const int first_child = (comm.rank() * branches) + 1;
  std::vector<std::string> received(std::clamp(comm.size() - first_child, 0, branches));
  std::vector<Task> receiving;
  receiving.reserve(received.size());
  for (int i = 0; i < std::ssize(received); ++i) {
    receiving.push_back(receive_results(comm, first_child + i, received[i]));
  }
  co_await until([&] {
    std::erase_if(receiving, [](Task& task) { return task.poll(); });
    return receiving.empty();
  });
  for (std::string& packed : received) results += std::exchange(packed, {});
  if (comm.rank() > 0) {
    Task sending = send_results(comm, (comm.rank() - 1) / branches, results);
    co_await sending;
  }
}

MergedResults::MergedResults(std::string_view results, std::int64_t blocks,
                             std::span<const std::string> hosts)
    : checksums_(blocks), recorded_(blocks), digests_(hosts.size()) {
  std::map<int, Error> failures;
  for (Unpacker unpack(results); !unpack.empty();) {
    Entry entry{};
    unpack(entry);
    if (entry == Entry::checksums) {
      std::int64_t block = 0;
      std::vector<std::uint64_t> checksums;
      unpack(block, checksums);
      for (const std::uint64_t checksum : checksums) record(block++, checksum);
    } else if (entry == Entry::fragment) {
      Fragment& fragment = fragments_.emplace_back();
      unpack(fragment.block, fragment.offset, fragment.bytes);
    } else if (entry == Entry::non_finite) {
      std::int64_t array = 0;
      unpack(array);
      non_finite_.insert(array);
    } else if (entry == Entry::digest) {
      int rank = 0;
      std::int64_t array = 0;
      unpack(rank, array);
      unpack(digests_.at(rank)[array]);
    } else {
      int rank = 0;
      std::string_view encoded;
      unpack(rank, encoded);
      failures.try_emplace(rank, decode_error(encoded));
    }
  }
  if (!failures.empty()) {
    const auto& [rank, error] = *failures.begin();
    fail(error.code(), "{}: {}", describe_ranks(std::array{rank}, hosts), error.message());
  }
  hash_fragments();
  if (const auto missing = std::count(recorded_.begin(), recorded_.end(), false); missing > 0) {
    fail(ErrorCode::internal, "no rank holds {} of the {} blocks", missing, blocks);
  }
}

void MergedResults::record(std::int64_t block, std::uint64_t checksum) {
  if (recorded_.at(block)) fail(ErrorCode::internal, "two ranks hold block {}", block);
  recorded_[block] = true;
  checksums_[block] = checksum;
}

void MergedResults::hash_fragments() {
  std::ranges::sort(fragments_, {}, &Fragment::offset);
  std::string block;
  for (auto fragment = fragments_.begin(); fragment != fragments_.end(); ++fragment) {
    block += fragment->bytes;
    const auto next = std::next(fragment);
    if (next == fragments_.end() || next->block != fragment->block) {
      record(fragment->block, checksum_of(block.data(), std::ssize(block)));
      block.clear();
    } else if (next->offset != fragment->offset + std::ssize(fragment->bytes)) {
      fail(ErrorCode::internal, "the parts of block {} do not meet", fragment->block);
    }
  }
}

void MergedResults::write_fragments(const File& file) const {
  for (const Fragment& fragment : fragments_) {
    file.write(fragment.bytes.data(), std::ssize(fragment.bytes), fragment.offset);
  }
}

}  // namespace lockstep::detail::inline checkpoint
