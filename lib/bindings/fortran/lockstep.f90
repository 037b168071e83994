! The Fortran API, over the C one. Its parts are one translation unit, so that no build has to know
! which module uses which. The first is generated from the C headers, by c_api.awk.
!
! - Every procedure takes an optional `stat`. Without it, a failure prints its message and stops.
! - Ids and indices start at 1; ranks and GPUs at 0, as in MPI and CUDA.
! - Shapes are Fortran's, fastest first, and so appear reversed in checkpoints and messages.
! - A `class(*)` argument is a number of up to 64 bits; a count, a step or a seed is an integer.

include "c_api.f90"
include "calls.f90"
include "arrays.f90"
include "array_lists.f90"
include "grains.f90"
include "diagnostics.f90"
include "team.f90"
include "tensors.f90"
include "replica.f90"
include "network.f90"
include "snapshots.f90"
include "rules.f90"
include "schedules.f90"
include "optimizer.f90"
include "lbfgs.f90"
include "job.f90"
include "reservoir.f90"
include "statistics.f90"
include "checkpoint_file.f90"
include "checkpoints.f90"

module lockstep
  use lockstep_constants_m
  use lockstep_calls_m, only: lockstep_last_message, lockstep_dtype_size, lockstep_dtype_name, &
                              lockstep_device_name, lockstep_transport_name, lockstep_reason_name, &
                              lockstep_reduce_method_name
  use lockstep_arrays_m, only: lockstep_array, lockstep_f_pointer
  use lockstep_diagnostics_m, only: lockstep_versions, lockstep_version_info, lockstep_gpu_info, &
                                    lockstep_memory_use, lockstep_counters
  use lockstep_team_m, only: lockstep_team
  use lockstep_tensors_m, only: lockstep_tensor, lockstep_parameter, lockstep_buffer, &
                                lockstep_table, lockstep_rank_state
  use lockstep_grains_m, only: lockstep_grain
  use lockstep_replica_m, only: lockstep_replica, lockstep_step_results
  use lockstep_network_m
  use lockstep_snapshots_m
  use lockstep_rules_m, only: lockstep_group, lockstep_sgd, lockstep_adam, lockstep_adamw, &
                              lockstep_adagrad, lockstep_custom_rule, lockstep_owned_tensor, &
                              lockstep_update_procedure, lockstep_cost_procedure
  use lockstep_schedules_m, only: lockstep_schedule, lockstep_constant, lockstep_linear, &
                                  lockstep_cosine, lockstep_step_decay
  use lockstep_optimizer_m
  use lockstep_lbfgs_m
  use lockstep_job_m
  use lockstep_reservoir_m
  use lockstep_statistics_m
  use lockstep_checkpoint_file_m, only: lockstep_checkpoint_file, lockstep_array_info, &
                                        lockstep_path, lockstep_encode_name, &
                                        lockstep_list_checkpoints
  use lockstep_checkpoints_m
  implicit none
  private :: lockstep_rule_sgd, lockstep_rule_adam, lockstep_rule_adamw, lockstep_rule_adagrad, &
             lockstep_rule_custom, lockstep_schedule_constant, lockstep_schedule_linear, &
             lockstep_schedule_cosine, lockstep_schedule_step_decay
end module
