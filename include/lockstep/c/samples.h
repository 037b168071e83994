/* Samples from a running solver: a reservoir of them, and their statistics. */
#ifndef LOCKSTEP_C_SAMPLES_H
#define LOCKSTEP_C_SAMPLES_H

#include <lockstep/c/team.h>

#ifdef __cplusplus
extern "C" {
#endif

/** A random selection of a running solver's samples. */
typedef struct lockstep_reservoir lockstep_reservoir;
/** The running mean and variance of each feature. */
typedef struct lockstep_statistics lockstep_statistics;

/** One of the arrays that make up a sample, such as its input or its target. */
typedef struct lockstep_sample_field {
  const char* name;     /**< Names it in checkpoints and messages. */
  lockstep_dtype type;  /**< Of the elements. */
  int dimensions;       /**< The length of `shape`. */
  const int64_t* shape; /**< Of one sample, slowest first. */
} lockstep_sample_field;

/** For `lockstep_reservoir_create`. */
typedef struct lockstep_reservoir_options {
  size_t size;            /**< Set by the function that makes the struct. */
  int64_t capacity;       /**< The samples that all ranks keep between them. */
  int64_t batch;          /**< Samples in a global batch. */
  int64_t grain;          /**< Samples in a grain. 0 gives each rank one grain. */
  int64_t horizon;        /**< About how many of the latest samples it draws on. 0 means all. */
  uint64_t seed;          /**< Decides the random choices. */
  lockstep_stream stream; /**< Orders the reading of samples in device memory. */
} lockstep_reservoir_options;

/** The default options. Local; no wait; no errors. */
static inline lockstep_reservoir_options lockstep_reservoir_defaults(int64_t capacity,
                                                                     int64_t batch) {
  const lockstep_reservoir_options options = {sizeof options, capacity, batch, 0, 0, 0, NULL};
  return options;
}

/** Names and shapes are copied.
 *  Collective, between steps; waits for the ranks;
 *  fails on all: invalid_argument, mismatch, out_of_memory. */
LOCKSTEP_API lockstep_status lockstep_reservoir_create(lockstep_team* team,
                                                       const lockstep_sample_field* fields,
                                                       int count,
                                                       const lockstep_reservoir_options* options,
                                                       lockstep_reservoir** reservoir);
/** Ends the reservoir.
 *  Collective; waits for the ranks only if the team ends with it; fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_reservoir_destroy(lockstep_reservoir** reservoir);
/** Offers this rank's samples, as an array for each field. `keys`, in host memory, gives each a
 *  distinct number that is independent of the decomposition. If it is null, the samples are
 *  taken in the order of the ranks. It waits for the stream if an array is on a GPU.
 *  Collective, between steps; waits for the ranks, and the stream if the samples are on a GPU;
 *  fails on all: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_reservoir_add(lockstep_reservoir* reservoir,
                                                    const lockstep_array_view* arrays, int count,
                                                    const int64_t* keys);
/** This rank's grains of the next batch, valid until the next call.
 *  Collective, between steps; waits for the ranks; fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_reservoir_next(lockstep_reservoir* reservoir,
                                                     const lockstep_grain** grains, int64_t* count);
/** One field of such a grain's samples, in host memory that the caller may change. It is valid
 *  until the next batch is drawn.
 *  Local; no wait; fails here: invalid_argument. */
LOCKSTEP_API const lockstep_array_view* lockstep_reservoir_samples(lockstep_reservoir* reservoir,
                                                                   int field,
                                                                   const lockstep_grain* grain);
/** The samples that all ranks hold. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_reservoir_size(const lockstep_reservoir* reservoir);
/** The samples that all ranks have offered since the start of the run.
 *  Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_reservoir_seen(const lockstep_reservoir* reservoir);
/** Batches drawn since the start of the run. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_reservoir_batches(const lockstep_reservoir* reservoir);

/** The running mean and variance of each feature of f32 or f64 arrays of the shape [samples,
 *  features, ...]. `stream` orders all of its work on device memory.
 *  Collective, between steps; waits for the ranks;
 *  fails on all: invalid_argument, mismatch, out_of_memory. */
LOCKSTEP_API lockstep_status lockstep_statistics_create(lockstep_team* team, int64_t features,
                                                        lockstep_stream stream,
                                                        lockstep_statistics** statistics);
/** Ends the statistics.
 *  Collective; waits for the ranks only if the team ends with it; fails on all: mismatch. */
LOCKSTEP_API lockstep_status lockstep_statistics_destroy(lockstep_statistics** statistics);
/** Takes in this rank's samples, and waits for the stream if they are on a GPU. A NaN or an
 *  infinity fails on every rank, and changes nothing.
 *  Collective, between steps; waits for the ranks, and the stream if the samples are on a GPU;
 *  fails on all: invalid_argument. */
LOCKSTEP_API lockstep_status lockstep_statistics_add(lockstep_statistics* statistics,
                                                     const lockstep_array_view* array);
/** Subtracts each feature's mean in place, and divides by its standard deviation unless that is
 *  0.
 *  Local; no wait; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_statistics_normalise(const lockstep_statistics* statistics,
                                                           const lockstep_array_view* array);
/** The reverse. Local; no wait; fails here: invalid_argument, invalid_state. */
LOCKSTEP_API lockstep_status lockstep_statistics_denormalise(const lockstep_statistics* statistics,
                                                             const lockstep_array_view* array);
/** The values of each feature that have been added since the start of the run.
 *  Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_statistics_count(const lockstep_statistics* statistics);
/** The number of features. Local; no wait; no errors. */
LOCKSTEP_API int64_t lockstep_statistics_features(const lockstep_statistics* statistics);
/** A number for each feature, in host memory. Local; no wait; no errors. */
LOCKSTEP_API const double* lockstep_statistics_mean(const lockstep_statistics* statistics);
/** Likewise: the mean of the squared deviations. Local; no wait; no errors. */
LOCKSTEP_API const double* lockstep_statistics_variance(const lockstep_statistics* statistics);

#ifdef __cplusplus
}
#endif

#endif
