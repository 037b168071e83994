/* Samples from a running solver: a reservoir of them, and their statistics. */
#ifndef LOCKSTEP_C_SAMPLES_H
#define LOCKSTEP_C_SAMPLES_H

#include <lockstep/c/team.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lockstep_reservoir lockstep_reservoir;
typedef struct lockstep_statistics lockstep_statistics;

/** One of the arrays that make up a sample, such as its input or its target. */
typedef struct lockstep_sample_field {
  const char* name;
  lockstep_dtype type;
  int dimensions;
  const int64_t* shape; /**< Of one sample, slowest first. */
} lockstep_sample_field;

typedef struct lockstep_reservoir_options {
  size_t size;
  int64_t capacity; /**< The samples that all ranks keep between them. */
  int64_t batch;    /**< Samples in a global batch. */
  int64_t grain;    /**< Samples in a grain. 0 gives each rank one grain. */
  int64_t horizon;  /**< About how many of the latest samples it draws on. 0 means all. */
  uint64_t seed;
  lockstep_stream stream; /**< Orders the reading of samples in device memory. */
} lockstep_reservoir_options;

static inline lockstep_reservoir_options lockstep_reservoir_defaults(int64_t capacity,
                                                                     int64_t batch) {
  const lockstep_reservoir_options options = {sizeof options, capacity, batch, 0, 0, 0, NULL};
  return options;
}

/** Collective. Names and shapes are copied. */
LOCKSTEP_API lockstep_status lockstep_reservoir_create(lockstep_team* team,
                                                       const lockstep_sample_field* fields,
                                                       int count,
                                                       const lockstep_reservoir_options* options,
                                                       lockstep_reservoir** reservoir);
LOCKSTEP_API lockstep_status lockstep_reservoir_destroy(lockstep_reservoir** reservoir);
/** Collective, between steps. Offers this rank's samples, as an array for each field. `keys`, in
 * host memory, gives each a distinct number that is independent of the decomposition. If it is
 * null, the samples are taken in the order of the ranks. It waits for the stream if an array is on
 * a GPU. */
LOCKSTEP_API lockstep_status lockstep_reservoir_add(lockstep_reservoir* reservoir,
                                                    const lockstep_array_view* arrays, int count,
                                                    const int64_t* keys);
/** Collective, between steps. This rank's grains of the next batch, valid until the next call. */
LOCKSTEP_API lockstep_status lockstep_reservoir_next(lockstep_reservoir* reservoir,
                                                     const lockstep_grain** grains, int64_t* count);
/** One field of such a grain's samples, in host memory that the caller may change. It is valid
 * until the next batch is drawn. */
LOCKSTEP_API const lockstep_array_view* lockstep_reservoir_samples(lockstep_reservoir* reservoir,
                                                                   int field,
                                                                   const lockstep_grain* grain);
/** The samples that all ranks hold. */
LOCKSTEP_API int64_t lockstep_reservoir_size(const lockstep_reservoir* reservoir);
/** The samples that all ranks have offered since the start of the run. */
LOCKSTEP_API int64_t lockstep_reservoir_seen(const lockstep_reservoir* reservoir);
/** Batches drawn since the start of the run. */
LOCKSTEP_API int64_t lockstep_reservoir_batches(const lockstep_reservoir* reservoir);

/** Collective. The running mean and variance of each feature of f32 or f64 arrays of the shape
 *  [samples, features, ...]. `stream` orders all of its work on device memory. */
LOCKSTEP_API lockstep_status lockstep_statistics_create(lockstep_team* team, int64_t features,
                                                        lockstep_stream stream,
                                                        lockstep_statistics** statistics);
LOCKSTEP_API lockstep_status lockstep_statistics_destroy(lockstep_statistics** statistics);
/** Collective, between steps. Takes in this rank's samples, and waits for the stream if they are on
 * a GPU. A NaN or an infinity fails on every rank, and changes nothing. */
LOCKSTEP_API lockstep_status lockstep_statistics_add(lockstep_statistics* statistics,
                                                     const lockstep_array_view* array);
/** Subtracts each feature's mean in place, and divides by its standard deviation unless that is 0.
 */
LOCKSTEP_API lockstep_status lockstep_statistics_normalise(const lockstep_statistics* statistics,
                                                           const lockstep_array_view* array);
/** The reverse. */
LOCKSTEP_API lockstep_status lockstep_statistics_denormalise(const lockstep_statistics* statistics,
                                                             const lockstep_array_view* array);
/** The values of each feature that have been added since the start of the run. */
LOCKSTEP_API int64_t lockstep_statistics_count(const lockstep_statistics* statistics);
LOCKSTEP_API int64_t lockstep_statistics_features(const lockstep_statistics* statistics);
/** A number for each feature, in host memory. */
LOCKSTEP_API const double* lockstep_statistics_mean(const lockstep_statistics* statistics);
/** Likewise: the mean of the squared deviations. */
LOCKSTEP_API const double* lockstep_statistics_variance(const lockstep_statistics* statistics);

#ifdef __cplusplus
}
#endif

#endif
