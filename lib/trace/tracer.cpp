#include "trace/tracer.hpp"

#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <system_error>

#include "base/clock.hpp"
#include "base/error.hpp"

namespace lockstep::detail::inline trace {
namespace {

/// The most spans that may wait for the GPU, with two events each.
constexpr std::size_t max_gpu_records = 4096;
/// A span's two events cost a stream about 5 microseconds. Steps go untimed on the GPU as needed to
/// leave this long for each span, on average over `longest_credit`.
constexpr double seconds_a_gpu_span = 1e-3, longest_credit = 1;
constexpr int trace_tag = 2;

std::string json_string(std::string_view text) {
  std::string result = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || static_cast<unsigned char>(c) < ' ') {
      result += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      result += c;
    }
  }
  return result + '"';
}

/// Opening it changes nothing; `restart` empties it.
class TraceFile {
 public:
  explicit TraceFile(const std::string& path) : path_(path), file_(std::fopen(path.c_str(), "ae")) {
    if (!file_) refuse();
  }

  // Sibling teams may read the same LOCKSTEP_TRACE. With the lock, the last one's trace is whole.
  // Both calls fail on what is no ordinary file, where neither is needed.
  void restart() {
    std::ignore = flock(fileno(file_.get()), LOCK_EX);
    std::ignore = ftruncate(fileno(file_.get()), 0);
  }
  /// A failure shows in `finish`, so that no rank is left waiting to send its spans.
  void append(std::string_view text) { std::fwrite(text.data(), 1, text.size(), file_.get()); }
  void finish() {
    if (std::fflush(file_.get()) != 0 || std::ferror(file_.get()) != 0) refuse();
  }

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  [[noreturn]] void refuse() const {
    fail(ErrorCode::io, "the trace \"{}\" cannot be written: {}", path_,
         std::generic_category().message(errno));
  }

  const std::string& path_;
  std::unique_ptr<std::FILE, Close> file_;
};

}  // namespace

Tracer::Tracer(Device& device, Monitor& monitor, const Settings& settings, bool enabled)
    : device_(device),
      path_(settings.trace),
      capacity_(settings.trace_events),
      enabled_(enabled),
      origin_(now()) {
  if (!enabled_ || device_.gpu() < 0) return;
  const OwnedStream idle = device_.make_stream();
  anchor_ = record_event(idle.get());
  monitor.wait([this] { return anchor_->done(); }, "the GPU");
  anchor_time_ = now();
}

Tracer::Span::Span(Tracer& tracer, const char* name)
    : tracer_(tracer), name_(name), start_(tracer.enabled_ ? now() : 0) {
  tracer_.device_.push_range(name);
}

Tracer::Span::~Span() {
  tracer_.device_.pop_range();
  if (!tracer_.enabled_) return;
  const double end = now();
  warn_on_error([&] {
    const std::scoped_lock lock(tracer_.mutex_);
    tracer_.add({name_, tracer_.thread_track(), start_, end});
  });
}

Tracer::StreamSpan::StreamSpan(Tracer& tracer, const char* name, Stream stream)
    : tracer_(tracer), name_(name), stream_(stream) {
  if (!tracer_.enabled_) return;
  if (tracer_.device_.gpu() < 0) {
    start_ = now();
  } else if (!tracer_.device_.capturing(stream)) {
    const std::scoped_lock lock(tracer_.mutex_);
    if (!tracer_.afford_gpu_span()) return;
    tracer_.collect_gpu_records();
    if (tracer_.gpu_records_.size() < max_gpu_records &&
        std::ssize(tracer_.records_) < tracer_.capacity_) {
      start_event_ = tracer_.record_event(stream);
    } else {
      ++tracer_.dropped_;
    }
  }
}

Tracer::StreamSpan::~StreamSpan() {
  if (start_ < 0 && !start_event_) return;
  warn_on_error([&] {
    const std::scoped_lock lock(tracer_.mutex_);
    const int track = tracer_.stream_track(start_event_ ? stream_ : nullptr);
    if (start_event_) {
      tracer_.gpu_records_.push_back(
          {name_, track, std::move(start_event_), tracer_.record_event(stream_)});
    } else {
      tracer_.add({name_, track, start_, now()});
    }
  });
}

void Tracer::end_step(std::int64_t steps) {
  if (!enabled_) return;
  const std::scoped_lock lock(mutex_);
  if (steps % period_ == 0) {
    const double credit = now() - paid_until_;
    if (credit < 0) period_ *= 2;
    if (credit > longest_credit / 2 && period_ > 1) period_ /= 2;
  }
  resting_ = steps % period_ != 0;
}

bool Tracer::afford_gpu_span() {
  const double earliest = now() - longest_credit;
  // The rest also ends if no further step comes to end it.
  if (resting_ && paid_until_ > earliest) {
    ++untimed_;
    return false;
  }
  resting_ = false;
  paid_until_ = std::max(paid_until_, earliest) + seconds_a_gpu_span;
  return true;
}

void Tracer::add(Record record) {
  if (std::ssize(records_) < capacity_) {
    records_.push_back(record);
  } else {
    ++dropped_;
  }
}

int Tracer::track_named(const std::string& name) {
  track_names_.push_back(name);
  return static_cast<int>(track_names_.size()) - 1;
}

int Tracer::thread_track() {
  const auto [entry, is_new] = thread_tracks_.try_emplace(std::this_thread::get_id());
  if (is_new) entry->second = track_named(fmt::format("thread {}", thread_tracks_.size()));
  return entry->second;
}

int Tracer::stream_track(Stream stream) {
  const auto [entry, is_new] = stream_tracks_.try_emplace(stream);
  if (is_new) {
    entry->second = track_named(
        device_.gpu() < 0 ? "tasks" : fmt::format("GPU stream {}", stream_tracks_.size()));
  }
  return entry->second;
}

std::unique_ptr<Event> Tracer::record_event(Stream stream) {
  if (spare_events_.empty()) spare_events_.push_back(device_.make_event(true));
  std::unique_ptr<Event> event = std::move(spare_events_.back());
  spare_events_.pop_back();
  event->record(stream);
  return event;
}

void Tracer::collect_gpu_records() {
  for (; !gpu_records_.empty() && gpu_records_.front().end->done(); gpu_records_.pop_front()) {
    GpuRecord& record = gpu_records_.front();
    anchor_time_ += record.start->seconds_since(*anchor_);
    add({record.name, record.track, anchor_time_,
         anchor_time_ + record.end->seconds_since(*record.start)});
    spare_events_.push_back(std::exchange(anchor_, std::move(record.start)));
    spare_events_.push_back(std::move(record.end));
  }
}

std::string Tracer::to_json(int rank, std::string_view host) const {
  std::string json = fmt::format(
      R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":{},"dropped_spans":{},)"
      R"("untimed_gpu_spans":{}}}}})",
      rank, json_string(fmt::format("rank {} ({})", rank, host)),
      dropped_ + std::ssize(gpu_records_), untimed_);
  const auto out = std::back_inserter(json);
  for (std::size_t track = 0; track < track_names_.size(); ++track) {
    json += ",\n";
    fmt::format_to(out,
                   R"({{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":{}}}}})",
                   rank, track + 1, json_string(track_names_[track]));
  }
  for (const Record& record : records_) {
    json += ",\n";
    fmt::format_to(out, R"({{"ph":"X","name":{},"pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f}}})",
                   json_string(record.name), rank, record.track + 1, (record.start - origin_) * 1e6,
                   (record.end - record.start) * 1e6);
  }
  return json;
}

void Tracer::require_writable() const { const TraceFile file(path_); }

void Tracer::write(Agreement& agreement) {
  if (!enabled_) return;
  Monitor& monitor = agreement.monitor();
  std::string json;
  std::optional<TraceFile> file;
  agreement.agree([&] {
    const std::scoped_lock lock(mutex_);
    collect_gpu_records();
    json = to_json(monitor.rank(), monitor.hosts()[monitor.rank()]);
    if (monitor.rank() == 0) file.emplace(path_);
  });

  const Comm& comm = monitor.comm();
  const std::int64_t length = std::ssize(json);
  const auto lengths =
      monitor.wait(comm.allgather(bytes_of<std::int64_t>({&length, 1}))).values<std::int64_t>();
  if (file) {
    file->restart();
    file->append("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n");
    file->append(json);
    for (int rank = 1; rank < comm.size(); ++rank) {
      file->append(",\n");
      file->append(monitor.wait(comm.receive(lengths[rank], rank, trace_tag)).bytes());
    }
    file->append("\n]}\n");
    file->finish();
  } else {
    monitor.wait(comm.send(json, 0, trace_tag));
  }
}

}  // namespace lockstep::detail::inline trace
