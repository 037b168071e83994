// The C functions whose first argument is a handle. test_coverage.py keeps the list complete.
#pragma once

// clang-format off
#define EACH_C_FUNCTION(X) \
  X(team_fail) X(team_rank) X(team_size) X(team_local_rank) X(team_local_size) X(team_nodes) \
  X(team_host) X(team_device) X(team_gpu) X(team_transport) X(team_broadcast) X(team_allreduce) \
  X(team_allgather) X(team_ordered_sum) X(team_barrier) X(team_wait) X(team_copy) \
  X(team_reduce_scatter) X(team_allgatherv) X(team_alltoall) X(replica_observe) \
  X(replica_reduce_method) X(replica_frozen) X(replica_hand_over) X(replica_hand_over_on) \
  X(team_threads) X(replica_export) X(checkpoint_file_export) \
  X(team_begin_patience) X(team_end_patience) X(team_declare_gpu) X(team_audit) X(team_gpus) \
  X(team_memory) X(team_counters) X(team_free_bytes) X(team_slowest_rank) X(replica_create) \
  X(replica_size) X(replica_find) X(replica_tensor) X(replica_stream) X(replica_values) \
  X(replica_gradient) X(replica_replicate) X(replica_changed) X(replica_on_update) \
  X(replica_broadcast_buffers) X(replica_average_buffers) X(replica_check_identical) \
  X(replica_freeze) X(replica_begin) X(replica_in_grain) X(replica_set_weight) \
  X(replica_add_loss) X(replica_loss_slot) X(replica_loss_scale) X(replica_ready) \
  X(replica_ready_on) X(replica_add_rows) X(replica_finish) X(replica_clear) X(replica_loss) \
  X(replica_weight) X(replica_gradient_norm) X(replica_idle) X(replica_used) \
  X(replica_nonfinite_tensor) X(replica_skipped_steps) X(replica_rows) X(snapshots_create) \
  X(snapshots_bytes) X(snapshots_offset) X(snapshots_publish) X(snapshots_read) \
  X(optimizer_create) X(optimizer_step) X(optimizer_replayed) X(optimizer_steps) \
  X(optimizer_set_lr) X(optimizer_set_group_lr) X(optimizer_lr) X(optimizer_sharded) \
  X(optimizer_skip) X(optimizer_updates) X(optimizer_set_weight_decay) X(optimizer_set_betas) \
  X(optimizer_set_group_weight_decay) X(optimizer_set_group_betas) X(optimizer_set_clip) \
  X(optimizer_set_schedule) X(optimizer_scheduled_lr) X(optimizer_reduce_on_plateau) \
  X(optimizer_use_average) X(optimizer_using_average) X(optimizer_slots) X(optimizer_read_slot) \
  X(optimizer_write_slot) X(optimizer_set_steps) X(replica_assess) X(replica_latest) \
  X(replica_gradient_norm_of) X(lbfgs_create) X(lbfgs_set_bounds) X(lbfgs_set_element_bounds) \
  X(lbfgs_next) X(lbfgs_step) X(lbfgs_restart) X(lbfgs_status) X(lbfgs_loss) X(lbfgs_iterations) \
  X(lbfgs_evaluations) X(checkpoints_track_lbfgs) X(optimizer_set_momentum) \
  X(optimizer_set_group_momentum) \
  X(team_mean) X(network_create) X(network_forward) X(network_backward) X(network_backward_from) \
  X(reservoir_create) X(reservoir_add) X(reservoir_next) X(reservoir_samples) X(reservoir_size) \
  X(reservoir_seen) X(reservoir_batches) X(statistics_create) X(statistics_add) \
  X(statistics_normalise) X(statistics_denormalise) X(statistics_count) X(statistics_features) \
  X(statistics_mean) X(statistics_variance) X(checkpoints_track_reservoir) \
  X(checkpoints_track_statistics) \
  X(sampler_create) X(sampler_next) X(sampler_epoch) X(sampler_batches) \
  X(sampler_batches_per_epoch) X(stop_create) X(stop_requested) X(stop_request) X(stop_reason) \
  X(checkpoints_create) X(checkpoints_track_replica) X(checkpoints_track_optimizer) \
  X(checkpoints_track_sampler) X(checkpoints_track_array) X(checkpoints_track_rank_array) \
  X(checkpoints_track_distributed) X(checkpoints_track_rows) X(checkpoints_set_rank_bytes) \
  X(checkpoints_rank_bytes) X(checkpoints_untrack) X(checkpoints_peek_rows) \
  X(checkpoints_save_scored) X(checkpoints_rewind) X(checkpoints_due) X(checkpoints_on_commit) \
  X(checkpoint_file_score) \
  X(checkpoints_set_text) X(checkpoints_text) X(checkpoints_peek) X(checkpoints_restore) \
  X(checkpoints_save) X(checkpoints_wait) X(checkpoints_step) X(checkpoints_restored_ranks) \
  X(checkpoints_poll) X(replica_load) X(checkpoint_file_path) X(checkpoint_file_bytes) \
  X(checkpoint_file_format_version) X(checkpoint_file_step) X(checkpoint_file_ranks) \
  X(checkpoint_file_library_version) X(checkpoint_file_created) X(checkpoint_file_arrays) \
  X(checkpoint_file_find) X(checkpoint_file_read) X(checkpoint_file_verify)
// clang-format on
