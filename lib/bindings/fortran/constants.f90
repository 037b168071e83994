!> The enumerations of the C API.
module lockstep_constants_m
  implicit none

  enum, bind(c)
    enumerator :: lockstep_ok, lockstep_error_invalid_argument, lockstep_error_invalid_state, &
        lockstep_error_mismatch, lockstep_error_limit, lockstep_error_out_of_memory, &
        lockstep_error_device, lockstep_error_transport, lockstep_error_timeout, &
        lockstep_error_peer_failed, lockstep_error_io, lockstep_error_corrupt, &
        lockstep_error_unsupported, lockstep_error_not_finite, lockstep_error_drift, &
        lockstep_error_internal
  end enum
  enum, bind(c)
    enumerator :: lockstep_f16, lockstep_bf16, lockstep_f32, lockstep_f64, lockstep_i8, &
        lockstep_u8, lockstep_i16, lockstep_u16, lockstep_i32, lockstep_u32, lockstep_i64, &
        lockstep_u64
  end enum
  enum, bind(c)
    enumerator :: lockstep_device_auto, lockstep_device_cpu, lockstep_device_cuda
  end enum
  enum, bind(c)
    enumerator :: lockstep_transport_auto, lockstep_transport_nccl, lockstep_transport_mpi, &
        lockstep_transport_shm, lockstep_transport_none
  end enum
  enum, bind(c)
    enumerator :: lockstep_op_sum, lockstep_op_min, lockstep_op_max
  end enum
  enum, bind(c)
    enumerator :: lockstep_kind_parameter, lockstep_kind_buffer, lockstep_kind_table, &
        lockstep_kind_rank_state
  end enum
  enum, bind(c)
    enumerator :: lockstep_sum, lockstep_mean
  end enum
  enum, bind(c)
    enumerator :: lockstep_compress_none, lockstep_compress_bf16, lockstep_compress_fp16
  end enum
  enum, bind(c)
    enumerator :: lockstep_method_allreduce, lockstep_method_partitioned, &
        lockstep_method_shared_memory
  end enum
  enum, bind(c)
    enumerator :: lockstep_event_access, lockstep_event_finish, lockstep_event_update
  end enum
  enum, bind(c)
    enumerator :: lockstep_rule_sgd, lockstep_rule_adam, lockstep_rule_adamw, lockstep_rule_adagrad
  end enum
  enum, bind(c)
    enumerator :: lockstep_shard_auto, lockstep_shard_off, lockstep_shard_on
  end enum
  enum, bind(c)
    enumerator :: lockstep_reason_none, lockstep_reason_caller, lockstep_reason_signal, &
        lockstep_reason_file, lockstep_reason_time_limit
  end enum
end module
