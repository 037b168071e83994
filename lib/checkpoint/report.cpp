#include "checkpoint/report.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "base/settings.hpp"
#include "base/text.hpp"
#include "checkpoint/format.hpp"

namespace lockstep::detail {
namespace {

enum class Entry : char { checksums, fragment, failure };

/// The tree advances about a level a step, so it is wide: 4,096 ranks are three levels deep.
constexpr int branches = 16;
constexpr std::int64_t message_bytes = 256 * mib;
constexpr int report_tag = 0;

Task send_report(const Comm& comm, int to, std::string_view report) {
  const std::array size = {std::int64_t{std::ssize(report)}};
  Pending announced = comm.send(bytes_of<std::int64_t>(size), to, report_tag);
  for (std::int64_t at = 0; at < size[0]; at += message_bytes) {
    Pending sent = comm.send(report.substr(at, message_bytes), to, report_tag);
    co_await sent;
  }
  co_await announced;
}

Task receive_report(const Comm& comm, int from, std::string& report) {
  Pending announced = comm.receive(sizeof(std::int64_t), from, report_tag);
  co_await announced;
  const std::int64_t size = announced.values<std::int64_t>()[0];
  for (std::int64_t at = 0; at < size; at += message_bytes) {
    Pending received = comm.receive(std::min(message_bytes, size - at), from, report_tag);
    co_await received;
    report += received.bytes();
  }
}

}  // namespace

void Report::add_checksums(std::int64_t first, const std::vector<std::uint64_t>& checksums) {
  packer_(Entry::checksums, first, checksums);
}

void Report::add_fragment(std::int64_t block, std::int64_t offset, std::string_view bytes) {
  packer_(Entry::fragment, block, offset, bytes);
}

void Report::add_failure(int rank, const Error& error) {
  packer_(Entry::failure, rank, error.code(), std::string_view(error.message()));
}

Task gather_reports(const Comm& comm, std::string& reports) {
  const int first_child = (comm.rank() * branches) + 1;
  std::vector<std::string> received(std::clamp(comm.size() - first_child, 0, branches));
  std::vector<Task> receiving;
  receiving.reserve(received.size());
  for (int i = 0; i < std::ssize(received); ++i) {
    receiving.push_back(receive_report(comm, first_child + i, received[i]));
  }
  co_await until([&] {
    std::erase_if(receiving, [](Task& task) { return task.poll(); });
    return receiving.empty();
  });
  for (std::string& report : received) reports += std::exchange(report, {});
  if (comm.rank() > 0) {
    Task sending = send_report(comm, (comm.rank() - 1) / branches, reports);
    co_await sending;
  }
}

ReportTally::ReportTally(std::string_view reports, std::int64_t blocks,
                         std::span<const std::string> hosts)
    : checksums_(blocks), entered_(blocks) {
  std::map<int, Error> failures;
  for (Unpacker unpack(reports); !unpack.empty();) {
    Entry entry{};
    unpack(entry);
    if (entry == Entry::checksums) {
      std::int64_t block = 0;
      std::vector<std::uint64_t> checksums;
      unpack(block, checksums);
      for (const std::uint64_t checksum : checksums) enter(block++, checksum);
    } else if (entry == Entry::fragment) {
      Fragment& fragment = fragments_.emplace_back();
      unpack(fragment.block, fragment.offset, fragment.bytes);
    } else {
      int rank = 0;
      ErrorCode code{};
      std::string message;
      unpack(rank, code, message);
      failures.try_emplace(rank, code, message);
    }
  }
  if (!failures.empty()) {
    const auto& [rank, error] = *failures.begin();
    fail(error.code(), "{}: {}", describe_ranks(std::array{rank}, hosts), error.message());
  }
  hash_fragments();
  if (const auto missing = std::count(entered_.begin(), entered_.end(), false); missing > 0) {
    fail(ErrorCode::internal, "no rank holds {} of the {} blocks", missing, blocks);
  }
}

void ReportTally::enter(std::int64_t block, std::uint64_t checksum) {
  if (entered_.at(block)) fail(ErrorCode::internal, "two ranks hold block {}", block);
  entered_[block] = true;
  checksums_[block] = checksum;
}

void ReportTally::hash_fragments() {
  std::ranges::sort(fragments_, {}, &Fragment::offset);
  std::string block;
  for (auto fragment = fragments_.begin(); fragment != fragments_.end(); ++fragment) {
    block += fragment->bytes;
    const auto next = std::next(fragment);
    if (next == fragments_.end() || next->block != fragment->block) {
      enter(fragment->block, checksum_of(block.data(), std::ssize(block)));
      block.clear();
    } else if (next->offset != fragment->offset + std::ssize(fragment->bytes)) {
      fail(ErrorCode::internal, "the parts of block {} do not meet", fragment->block);
    }
  }
}

void ReportTally::write_fragments(const File& file) const {
  for (const Fragment& fragment : fragments_) {
    file.write(fragment.bytes.data(), std::ssize(fragment.bytes), fragment.offset);
  }
}

}  // namespace lockstep::detail
