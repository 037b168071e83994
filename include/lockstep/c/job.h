/* The sampler, requests to stop, and the parser of settings. */
#ifndef LOCKSTEP_C_JOB_H
#define LOCKSTEP_C_JOB_H

#include <lockstep/c/team.h>

#include <signal.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lockstep_sampler lockstep_sampler;
typedef struct lockstep_stop lockstep_stop;

typedef struct lockstep_sampler_options {
  size_t size;
  int64_t samples; /**< The size of the data set. */
  int64_t batch;   /**< Samples in a global batch. An epoch's last batch may be short. */
  int64_t grain;   /**< Samples in a grain. 0 gives each rank one grain. */
  bool shuffle;
  uint64_t seed;
  bool drop_last; /**< Leaves out an epoch's last batch if it is short. */
} lockstep_sampler_options;

static inline lockstep_sampler_options lockstep_sampler_defaults(int64_t samples, int64_t batch) {
  const lockstep_sampler_options options = {sizeof options, samples, batch, 0, true, 0, false};
  return options;
}

/** Collective. */
LOCKSTEP_API lockstep_status lockstep_sampler_create(lockstep_team* team,
                                                     const lockstep_sampler_options* options,
                                                     lockstep_sampler** sampler);
LOCKSTEP_API lockstep_status lockstep_sampler_destroy(lockstep_sampler** sampler);
/** This rank's grains of the next batch: none, one or many. Valid until the next call. Every
 *  rank calls it once a step; it does not communicate. */
LOCKSTEP_API lockstep_status lockstep_sampler_next(lockstep_sampler* sampler,
                                                   const lockstep_grain** grains, int64_t* count);
/** Epochs whose every batch has been drawn. */
LOCKSTEP_API int64_t lockstep_sampler_epoch(const lockstep_sampler* sampler);
/** Batches drawn since the start of the run. */
LOCKSTEP_API int64_t lockstep_sampler_batches(const lockstep_sampler* sampler);
LOCKSTEP_API int64_t lockstep_sampler_batches_per_epoch(const lockstep_sampler* sampler);

/** Signals, such as SIGTERM and SIGINT. Entries that are 0 are ignored. */
typedef int lockstep_signals[8];

typedef struct lockstep_stop_options {
  size_t size;
  const char* file;         /**< Stop once this file exists. LOCKSTEP_STOP_FILE */
  int signal;               /**< Stop when any rank gets it. 0 installs no handler. */
  double time_limit;        /**< Seconds from now by which the job must end. LOCKSTEP_TIME_LIMIT */
  double reserve;           /**< Seconds of those to leave for the last save; 0 for an estimate. */
  lockstep_signals signals; /**< Further signals that act as `signal` does. */
} lockstep_stop_options;

static inline lockstep_stop_options lockstep_stop_defaults(void) {
  const lockstep_stop_options options = {sizeof options, NULL, SIGUSR1, 0, 0, {0}};
  return options;
}

typedef int lockstep_reason;
enum {
  LOCKSTEP_REASON_NONE,
  LOCKSTEP_REASON_CALLER,
  LOCKSTEP_REASON_SIGNAL,
  LOCKSTEP_REASON_FILE,
  LOCKSTEP_REASON_TIME_LIMIT
};

LOCKSTEP_API const char* lockstep_reason_name(lockstep_reason reason);

/** Collective. Turns a request that reaches any one rank into a stop at the same step on all. */
LOCKSTEP_API lockstep_status lockstep_stop_create(lockstep_team* team,
                                                  const lockstep_stop_options* options,
                                                  lockstep_stop** stop);
LOCKSTEP_API lockstep_status lockstep_stop_destroy(lockstep_stop** stop);
/** Collective, once a step. It does not make ranks wait for each other. */
LOCKSTEP_API lockstep_status lockstep_stop_requested(lockstep_stop* stop, bool* requested);
/** Asks for a stop from this rank, on any thread. */
LOCKSTEP_API lockstep_status lockstep_stop_request(lockstep_stop* stop);
LOCKSTEP_API lockstep_reason lockstep_stop_reason(const lockstep_stop* stop);

/* The parser of the LOCKSTEP_* variables, as <lockstep/parse.hpp> describes it. For bad text these
   return -1, false or NULL, and set lockstep_last_status() and lockstep_last_message(). */
LOCKSTEP_API double lockstep_parse_seconds(const char* text);
LOCKSTEP_API int64_t lockstep_parse_bytes(const char* text);
LOCKSTEP_API int64_t lockstep_parse_count(const char* text, int64_t least, int64_t most);
LOCKSTEP_API bool lockstep_parse_switch(const char* text);
/** The index of the text among `choices`, such as "auto|cpu|cuda". */
LOCKSTEP_API int lockstep_parse_choice(const char* text, const char* choices);
/** The result is valid until this thread's next call of this function. */
LOCKSTEP_API const char* lockstep_parse_path(const char* text);

#ifdef __cplusplus
}
#endif

#endif
