// Reservoir sampling (Vitter's algorithm R). The slot that a sample takes is a function of its
// number in the whole run, so any rank can work it out, and each rank keeps a run of the slots.
#include <lockstep/reservoir.hpp>

#include <set>

#include "base/saveable.hpp"
#include "data/batch_cut.hpp"
#include "data/host_data.hpp"
#include "data/sample_order.hpp"

namespace lockstep {
namespace detail::inline data {
namespace {

Shape with_first_axis(std::int64_t length, Shape shape) {
  shape.insert(shape.begin(), length);
  return shape;
}

/// One field of this rank's slots, and of its part of the last batch.
struct Column {
  SampleField field;
  std::int64_t sample_bytes;
  std::vector<std::byte> slots;
  std::vector<std::byte> batch = {};
};

void check_reservoir_options(const ReservoirOptions& options) {
  require(options.capacity > 0, "a reservoir's capacity must be at least 1, not {}",
          options.capacity);
  require(options.batch > 0 && options.batch <= options.capacity,
          "a reservoir's batch must be from 1 to its capacity of {}, not {}", options.capacity,
          options.batch);
  require(options.grain >= 0, "a reservoir's grain must be 0 or more, not {}", options.grain);
  require(options.horizon == 0 || options.horizon >= options.capacity,
          "a reservoir's horizon must be 0, or at least its capacity of {}, not {}",
          options.capacity, options.horizon);
}

class ReservoirState final : public Saveable {
 public:
  ReservoirState(std::shared_ptr<TeamState> team, const std::vector<SampleField>& fields,
                 const ReservoirOptions& options)
      : team_(std::move(team)), options_(options) {
    check_reservoir_options(options);
    require(!fields.empty(), "a reservoir needs at least one field");
    options_.grain = std::min(options.grain, options.batch);
    own_ = share_of(options.capacity, team_->rank(), team_->size());
    std::set<std::string_view> names;
    for (const SampleField& field : fields) {
      check_name(field.name);
      require(names.insert(field.name).second, "two fields are named \"{}\"", field.name);
      require(element_count(with_first_axis(options.capacity, field.shape)) > 0,
              "the field \"{}\" has no elements", field.name);
      const std::int64_t bytes = element_count(field.shape) * size_of(field.type);
      columns_.push_back({field, bytes, std::vector<std::byte>(own_.count * bytes)});
      sample_bytes_ += bytes;
    }
  }

  /// What must be the same on every rank.
  [[nodiscard]] std::string describe_all() const {
    std::string text =
        fmt::format("capacity={} batch={} grain={} horizon={} seed={}", options_.capacity,
                    options_.batch, options_.grain, options_.horizon, options_.seed);
    for (const Column& column : columns_) {
      const auto& [name, type, shape] = column.field;
      text += fmt::format(" {}={}", name, describe(type, shape));
    }
    return text;
  }

  [[nodiscard]] std::int64_t size() const { return std::min(seen_, options_.capacity); }
  [[nodiscard]] std::int64_t seen() const { return seen_; }
  [[nodiscard]] std::int64_t batches() const { return batches_; }

  void add(const ArrayViews& samples, const std::int64_t* keys) {
    enter("add");
    std::vector<HostArray> arrays;
    team_->agreement().agree([&] { arrays = read(samples, keys); });
    order_.arrange(*team_, samples[0].shape()[0], keys);
    store(exchange_messages(*team_, pack_kept(arrays)));
    seen_ += order_.total();
  }

  const std::vector<Grain>& next() {
    enter("next");
    const BatchCut cut{std::min(options_.batch, size()), options_.grain, team_->size()};
    fetch(cut);
    cut.make_grains(team_->rank(), drawn_, seed_for(for_grains, batches_), grains_);
    ++batches_;
    return grains_;
  }

  [[nodiscard]] ArrayView samples(int field, const Grain& grain) const {
    require(field >= 0 && field < std::ssize(columns_),
            "there is no such field: the reservoir has {}", columns_.size());
    const auto found = std::ranges::find(grains_, grain.index, &Grain::index);
    require(found != grains_.end() && found->seed == grain.seed,
            "this grain is not one that the reservoir's last `next` gave this rank");
    const Column& column = columns_[field];
    return {column.batch.data() + ((found->samples - drawn_.data()) * column.sample_bytes),
            column.field.type, with_first_axis(found->count, column.field.shape)};
  }

  std::vector<SavedArray> arrays() override {
    std::vector<SavedArray> arrays = {required_array("reservoir", "seen", &seen_),
                                      required_array("reservoir", "batches", &batches_),
                                      required_array("reservoir", "seed", &options_.seed)};
    arrays[0].vet = [](const void* saved) {
      if (*static_cast<const std::int64_t*>(saved) < 0)
        fail(ErrorCode::mismatch, "the checkpoint's reservoir has a negative number of samples");
    };
    std::vector<std::int64_t> rows(team_->size());
    for (int rank = 0; rank < team_->size(); ++rank)
      rows[rank] = share_of(options_.capacity, rank, team_->size()).count;
    for (Column& column : columns_) {
      arrays.push_back({.group = "samples",
                        .name = column.field.name,
                        .type = column.field.type,
                        .shape = with_first_axis(options_.capacity, column.field.shape),
                        .distribution = Distribution::decomposed,
                        .rows = {rows, column.slots.data()}});
    }
    return arrays;
  }

 private:
  enum SeedUse : std::uint8_t { for_slots, for_batches, for_grains };

  /// Goes ahead of a sample on its way to a slot.
  struct Header {
    std::int64_t number;
    std::int64_t slot;
  };

  [[nodiscard]] std::uint64_t seed_for(SeedUse use, std::int64_t index) const {
    return derive_seed(derive_seed(options_.seed, use), index);
  }

  void enter(std::string_view call) {
    team_->collectives().enter(fmt::format("Reservoir::{}(capacity {}, {} seen, {} batches)", call,
                                           options_.capacity, seen_, batches_));
  }

  [[nodiscard]] std::vector<HostArray> read(const ArrayViews& samples,
                                            const std::int64_t* keys) const {
    require(samples.size() == columns_.size(),
            "the reservoir has {} fields, and add was given {} arrays", columns_.size(),
            samples.size());
    require(keys == nullptr || team_->device().gpu_of(keys) < 0,
            "the reservoir's keys must be in host memory");
    std::vector<HostArray> arrays;
    for (const ArrayView& array : samples) {
      const SampleField& field = columns_[arrays.size()].field;
      const std::string what = fmt::format("the array for the field \"{}\"", field.name);
      arrays.emplace_back(*team_, array, options_.stream, what);
      const Shape wanted =
          with_first_axis(samples[0].shape().empty() ? 1 : samples[0].shape()[0], field.shape);
      require(array.type() == field.type && array.shape() == wanted, "{} is {}, and must be {}",
              what, describe(array), describe(field.type, wanted));
    }
    return arrays;
  }

  /// The slot of the run's sample of that number. One beyond the capacity means that it is dropped.
  [[nodiscard]] std::int64_t slot_for(std::int64_t number) const {
    if (number < options_.capacity) return number;
    const std::int64_t range =
        options_.horizon > 0 ? std::min(number + 1, options_.horizon) : number + 1;
    return static_cast<std::int64_t>(seed_for(for_slots, number) % range);
  }

  [[nodiscard]] Messages pack_kept(const std::vector<HostArray>& arrays) const {
    Messages messages(team_->size());
    for (std::int64_t i = 0; i < std::ssize(order_.places()); ++i) {
      const std::int64_t number = seen_ + order_.places()[i];
      const Header header{number, slot_for(number)};
      if (header.slot >= options_.capacity) continue;
      auto& message = messages[owner_of(header.slot, options_.capacity, team_->size())];
      append(message, &header, sizeof header);
      for (std::size_t field = 0; field < columns_.size(); ++field) {
        const std::int64_t bytes = columns_[field].sample_bytes;
        append(message, advance(arrays[field].data(), i * bytes), bytes);
      }
    }
    return messages;
  }

  /// Of several samples for one slot, the last in the run's order stays.
  void store(const Messages& messages) {
    std::vector<std::pair<Header, const std::byte*>> arrivals;
    for (const auto& message : messages) {
      for (std::size_t at = 0; at < message.size(); at += sizeof(Header) + sample_bytes_) {
        auto& [header, sample] = arrivals.emplace_back();
        std::memcpy(&header, &message[at], sizeof header);
        sample = &message[at + sizeof header];
      }
    }
    std::ranges::sort(arrivals, {}, [](const auto& arrival) { return arrival.first.number; });
    for (const auto& [header, sample] : arrivals)
      unpack_sample(sample, &Column::slots, header.slot - own_.first);
  }

  void unpack_sample(const std::byte* sample, std::vector<std::byte> Column::* to,
                     std::int64_t row) {
    for (Column& column : columns_) {
      std::memcpy(&(column.*to)[row * column.sample_bytes], sample, column.sample_bytes);
      sample += column.sample_bytes;
    }
  }

  /// Collective. Brings this rank its part of the next batch. Every rank draws the whole batch, so
  /// none needs to ask for a sample.
  void fetch(const BatchCut& cut) {
    const int ranks = team_->size();
    const Permutation order(std::max<std::int64_t>(size(), 1), seed_for(for_batches, batches_));
    Messages sent(ranks);
    std::vector<std::int64_t> expected(ranks);
    drawn_.clear();
    for (int rank = 0; rank < ranks; ++rank) {
      const Share share = cut.samples_of(rank);
      for (std::int64_t position = share.first; position < share.first + share.count; ++position) {
        const std::int64_t slot = order(position);
        const int owner = owner_of(slot, options_.capacity, ranks);
        if (rank == team_->rank()) {
          drawn_.push_back(slot);
          ++expected[owner];
        }
        if (owner == team_->rank()) pack_slot(slot, sent[rank]);
      }
    }
    Messages received(ranks);
    for (int rank = 0; rank < ranks; ++rank) received[rank].resize(expected[rank] * sample_bytes_);
    exchange_into(*team_, std::move(sent), received);

    for (Column& column : columns_) column.batch.resize(drawn_.size() * column.sample_bytes);
    for (std::int64_t row = std::ssize(drawn_) - 1; row >= 0; --row) {
      const int owner = owner_of(drawn_[row], options_.capacity, ranks);
      unpack_sample(&received[owner][--expected[owner] * sample_bytes_], &Column::batch, row);
    }
  }

  void pack_slot(std::int64_t slot, std::vector<std::byte>& message) const {
    for (const Column& column : columns_)
      append(message, &column.slots[(slot - own_.first) * column.sample_bytes],
             column.sample_bytes);
  }

  std::shared_ptr<TeamState> team_;
  ReservoirOptions options_;
  Share own_;
  std::vector<Column> columns_;
  std::int64_t sample_bytes_ = 0;
  std::int64_t seen_ = 0;
  std::int64_t batches_ = 0;
  SampleOrder order_;
  std::vector<std::int64_t> drawn_;  ///< The slots of this rank's part of the last batch.
  std::vector<Grain> grains_;
};

std::shared_ptr<ReservoirState> make_reservoir(const std::shared_ptr<TeamState>& team,
                                               const std::vector<SampleField>& fields,
                                               Sized<ReservoirOptions> options) {
  team->collectives().enter("Reservoir()");
  std::shared_ptr<ReservoirState> reservoir;
  team->agreement().agree(
      [&] { reservoir = std::make_shared<ReservoirState>(team, fields, unpack(options)); });
  team->agreement().require_same("the reservoir", reservoir->describe_all(),
                                 "Its capacity and its batch are those of all ranks together.");
  return reservoir;
}

ReservoirState& reservoir_of(const Reservoir& reservoir) {
  return Access::state_as<ReservoirState>(reservoir);
}

}  // namespace
}  // namespace detail::inline data

Reservoir::Reservoir(Team& team, const std::vector<SampleField>& fields,
                     detail::Sized<ReservoirOptions> options)
    : Trackable(detail::make_reservoir(detail::Access::state(team), fields, options)) {}

void Reservoir::add(const ArrayViews& samples, const std::int64_t* keys) {
  detail::reservoir_of(*this).add(samples, keys);
}

const std::vector<Grain>& Reservoir::next() { return detail::reservoir_of(*this).next(); }

ArrayView Reservoir::samples(int field, const Grain& grain) const {
  return detail::reservoir_of(*this).samples(field, grain);
}

std::int64_t Reservoir::size() const { return detail::reservoir_of(*this).size(); }
std::int64_t Reservoir::seen() const { return detail::reservoir_of(*this).seen(); }
std::int64_t Reservoir::batches() const { return detail::reservoir_of(*this).batches(); }

}  // namespace lockstep
