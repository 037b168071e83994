#pragma once

#include <deque>
#include <mutex>
#include <thread>

#include "base/settings.hpp"
#include "control/agreement.hpp"
#include "device/device.hpp"

namespace lockstep::detail::inline trace {

/// Collects spans of all of a rank's threads and of its GPU, for one Chrome trace of the team.
/// Thread-safe. Names are string literals, which are kept by address.
class Tracer {
 public:
  /// Made just after a collective, which aligns the ranks' clocks to within its latency.
  Tracer(Device& device, Monitor& monitor, const Settings& settings, bool enabled);

  /// Times a scope on the calling thread, and shows it to Nsight whether or not tracing is on.
  class Span {
   public:
    Span(Tracer& tracer, const char* name);
    ~Span();
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;

   private:
    Tracer& tracer_;
    const char* name_;
    double start_;
  };

  /// Times the work that a scope gives to a stream. On the host that is the scope itself, on a
  /// track of its own, since a task may be suspended and resumed within it.
  class StreamSpan {
   public:
    StreamSpan(Tracer& tracer, const char* name, Stream stream);
    ~StreamSpan();
    StreamSpan(const StreamSpan&) = delete;
    StreamSpan& operator=(const StreamSpan&) = delete;

   private:
    Tracer& tracer_;
    const char* name_;
    Stream stream_;
    double start_ = -1;
    std::unique_ptr<Event> start_event_;
  };

  /// Decides whether the next step is timed on the GPU.
  void end_step(std::int64_t steps);
  /// Finds out at the start of a job, rather than at its end, that the file cannot be written.
  void require_writable() const;
  /// Collective. Rank 0 writes the file, taking one rank's spans at a time.
  void write(Agreement& agreement);

 private:
  struct Record {
    const char* name;
    int track;
    double start, end;
  };
  struct GpuRecord {
    const char* name;
    int track;
    std::unique_ptr<Event> start, end;
  };

  // These need the mutex.
  void add(Record record);
  int track_named(const std::string& name);
  int thread_track();
  int stream_track(Stream stream);
  std::unique_ptr<Event> record_event(Stream stream);
  bool afford_gpu_span();
  void collect_gpu_records();
  [[nodiscard]] std::string to_json(int rank, std::string_view host) const;

  Device& device_;
  const std::string path_;
  const std::int64_t capacity_;
  const bool enabled_;
  const double origin_;

  std::mutex mutex_;
  std::vector<Record> records_;
  std::int64_t dropped_ = 0;
  std::vector<std::string> track_names_;
  std::map<std::thread::id, int> thread_tracks_;
  std::map<Stream, int> stream_tracks_;
  std::deque<GpuRecord> gpu_records_;
  std::vector<std::unique_ptr<Event>> spare_events_;
  /// GPU times are chained from event to event, since CUDA gives intervals in single precision.
  std::unique_ptr<Event> anchor_;
  double anchor_time_ = 0;
  double paid_until_ = 0;    ///< When enough time will have passed for the GPU spans so far.
  std::int64_t period_ = 1;  ///< A power of two, so that ranks time the same steps where they can.
  bool resting_ = false;
  std::int64_t untimed_ = 0;
};

}  // namespace lockstep::detail::inline trace
