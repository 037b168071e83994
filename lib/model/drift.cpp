#include "model/drift.hpp"

#include "base/hash.hpp"
#include "base/text.hpp"

namespace lockstep::detail::inline model {
namespace {

/// The ranks whose hash is not the commonest one. In a tie, the lowest rank is taken to be right.
std::vector<int> outliers(std::span<const std::uint64_t> hashes) {
  std::unordered_map<std::uint64_t, int> votes;
  for (const std::uint64_t hash : hashes) ++votes[hash];
  const std::uint64_t commonest =
      std::ranges::max(hashes, {}, [&](auto hash) { return votes[hash]; });
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(hashes); ++rank) {
    if (hashes[rank] != commonest) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

DriftCheck::DriftCheck(const Model& model) : model_(model) {
  constexpr std::int64_t chunk_bytes = 256 * kib;
  std::vector<Fingerprint::Chunk> chunks;
  for (TensorId id = 0; id < model.storage.size(); ++id) {
    const Stored& tensor = model.storage[id];
    if (!tensor.spec->trained()) continue;
    const bool short_words = is_16_bit_float(tensor.spec->type);
    const std::int64_t bytes = tensor.spec->bytes();
    for (std::int64_t done = 0; done < bytes; done += chunk_bytes) {
      const std::int64_t words = std::min(chunk_bytes, bytes - done) / (short_words ? 2 : 4);
      chunks.push_back({advance(tensor.values, done), words, short_words});
      tensor_of_chunk_.push_back(id);
    }
  }
  model.team.agreement().agree([&] {
    chunks_ = {model.device(), chunks, "bookkeeping"};
    hashes_ = model.device().allocate_pinned(chunks_.size() * size_of(u64), "bookkeeping");
  });
}

void DriftCheck::run() {
  auto* const of_chunks = data_of<std::uint64_t>(hashes_);
  model_.kernels().launch(Fingerprint{chunks_.data(), of_chunks}, chunks_.size(), model_.stream());
  model_.team.streams().wait_for(model_.stream());
  std::vector<std::uint64_t> of_tensors(model_.storage.size());
  for (std::int64_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    std::uint64_t& hash = of_tensors[tensor_of_chunk_[chunk]];
    hash = hash_bytes(of_chunks + chunk, sizeof hash, hash);
  }

  Agreement& agreement = model_.team.agreement();
  const std::int64_t id = agreement.first_difference(of_tensors);
  if (id < 0) return;
  const auto hashes = agreement.allgather_values<std::uint64_t>({&of_tensors[id], 1});
  fail(
      ErrorCode::drift,
      "the replicas have drifted apart: \"{}\" on {} differs from the other ranks'. Call replicate "
      "after initialising, and change values in the same way on every rank.",
      model_.name(static_cast<TensorId>(id)), describe_ranks(outliers(hashes), agreement.hosts()));
}

}  // namespace lockstep::detail::inline model
