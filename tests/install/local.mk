python_tests += \
  tests/install/test_install.py \
  tests/install/test_python.py \
  tests/install/test_released.py \
  tests/install/test_setup.py \
  tests/install/test_toolkit.py \
  tests/install/test_tutorials.py
test_files += \
  tests/install/conftest.py \
  tests/install/consumer/CMakeLists.txt \
  tests/install/consumer/main.c \
  tests/install/consumer/main.cpp \
  tests/install/consumer/main.cu \
  tests/install/consumer/main.f90 \
  tests/install/consumer/main.py \
  tests/install/released-symbols.txt
