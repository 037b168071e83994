python_tests += \
  tests/python/test_finetune.py \
  tests/python/test_in_situ.py \
  tests/python/test_library.py \
  tests/python/test_network.py \
  tests/python/test_torch.py
test_files += \
  examples/python/actors.py \
  examples/python/with_ddp.py \
  examples/python/with_lockstep.py \
  examples/python/embedding.py \
  examples/python/finetune.py \
  examples/python/mixed_precision.py \
  examples/python/recurrent.py \
  tests/python/conftest.py \
  tests/python/on_ranks/batch_norm_kernels.py \
  tests/python/on_ranks/conftest.py \
  tests/python/on_ranks/data_parallel_cases.py \
  tests/python/on_ranks/habits_cases.py \
  tests/python/on_ranks/inductor_cases.py \
  tests/python/on_ranks/library_cases.py \
  tests/python/on_ranks/models.py \
  tests/python/on_ranks/network_cases.py \
  tests/python/on_ranks/network_refusal_cases.py \
  tests/python/on_ranks/networks.py \
  tests/python/on_ranks/optimizer_cases.py \
  tests/python/on_ranks/torch_job_cases.py \
  tests/python/on_ranks/torch_optimizer_cases.py
