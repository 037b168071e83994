python_tests += \
  tests/train/test_against_pytorch.py \
  tests/train/test_command.py \
  tests/train/test_input.py \
  tests/train/test_netcdf.py \
  tests/train/test_quickstart.py \
  tests/train/test_reproducible.py \
  tests/train/test_resume.py \
  tests/train/test_slurm.py \
  tests/train/test_sources.py
test_files += \
  examples/slurm/mpirun.sbatch \
  examples/slurm/resilient.sbatch \
  examples/slurm/srun.sbatch \
  tests/train/accuracy.py \
  tests/train/conftest.py \
  tests/train/interrupt-array \
  tests/train/interrupt-job \
  tests/train/lose-node \
  tests/train/oracle.py \
  tests/train/trainer.py

fuzz_programs += tests/train/idx_fuzz
tests_train_idx_fuzz_SOURCES = \
  examples/train/input/array.cpp \
  examples/train/input/idx.cpp \
  examples/train/input/samples.cpp \
  tests/train/idx_fuzz.cpp
tests_train_idx_fuzz_LDADD = $(fuzz_libs) $(ZLIB_LIBS)
EXTRA_DIST += tests/train/idx_seeds
